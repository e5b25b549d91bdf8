// Handlers that compute nothing: they check, or they put other work in order.
#include <atomic>
#include <cstring>

#include "cpu/handlers.h"
#include "host/index.h"
#include "host/memory.h"
#include "host/report.h"

namespace jax_aclnn::cpu {

// ids -> ids, checked against the attribute "bound".
void CheckIndex(const HostCall& call) {
  const Buffer result = call.Result("ids");
  const Index index(IndexArg::Of(call, call.Integer("bound"), call.Integer("hidden_axes")));
  const Buffer ids = *InitialValueOf(call, "ids", result);
  const int64_t size = ids.element_bytes();
  std::atomic<bool> all_valid = true;
  ParallelFor(call.workers(), ids.size(), GrainFor(4 * size), [&](int64_t begin, int64_t end) {
    if (!index.AllInRange(begin, end)) all_valid = false;
    std::memmove(result.data + begin * size, ids.data + begin * size, (end - begin) * size);
  });
  if (!all_valid) index.Check();
}

void Report(const HostCall& call) {
  const Finding finding(call);
  if (finding.IsFault()) finding.Throw();
  FillZero(call.workers(), finding.zero.data, finding.zero.bytes());
}

// reads... -> zero, which XLA cannot know.
void After(const HostCall& call) { Initialize(call.workers(), call.Result("zero"), std::nullopt); }

}  // namespace jax_aclnn::cpu
