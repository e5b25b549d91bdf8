// Handlers that compute nothing: they check, or they put other work in order.
#include "cpu/handlers.h"
#include "cpu/memory.h"
#include "ops/bags.h"
#include "ops/rows.h"

namespace jax_aclnn::cpu {

void CheckIndex(const Call& call) {
  Index(call, call.Operand(0), call.Integer("bound"), call.Integer("hidden_axes")).Check();
  Initialize(call.workers(), call.Result(), InitialValueOf(call));
}

void Report(const Call& call) {
  const Buffer finding = call.Operand(0), value = call.Operand(1), result = call.Result();
  Require(finding.rank == 1 && finding.size() > 0 && value.size() == 1, "a finding and its value");
  const Ids numbers = IdsOf(finding);
  if (numbers[0] == 0) return FillZero(call.workers(), result.data, result.bytes());
  std::vector<int64_t> coordinates;
  for (int64_t i = 1; i < finding.size(); ++i) coordinates.push_back(numbers[i]);
  const std::string place = DescribeCoordinates(coordinates);
  if (call.Text("subject") == "offsets") {
    ThrowBadOffset(IdsOf(value)[0], place, call.Integer("bound"));
  }
  ThrowOutOfRange(value, 0, place, call.Integer("bound"));
}

void After(const Call& call) { Initialize(call.workers(), call.Result(), std::nullopt); }

}  // namespace jax_aclnn::cpu
