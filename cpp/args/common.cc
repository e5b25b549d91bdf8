#include "args/common.h"

namespace jax_aclnn {

IndexArg IndexArg::Of(const Call& call, int64_t bound, int64_t hidden_axes,
                      std::string_view operand) {
  IndexArg index = Padded(call, bound, operand);
  index.hidden_axes = hidden_axes;
  index.out_of_range = call.Choice("out_of_range", kOutOfRangeNames).value;
  return index;
}

IndexArg IndexArg::Padded(const Call& call, int64_t bound, std::string_view operand) {
  const Buffer buffer = call.Operand(operand);
  RequireIdDtype(buffer);
  Require(bound >= 0, "an axis size that is not negative");
  return {.buffer = buffer, .bound = bound, .hidden_axes = 0, .out_of_range = OutOfRange::kIgnore};
}

void RequireIdDtype(const Buffer& buffer) {
  Require(buffer.dtype == Dtype::kInt32 || buffer.dtype == Dtype::kUint32 ||
              buffer.dtype == Dtype::kInt64 || buffer.dtype == Dtype::kUint64,
          "indices of 32 or 64 bits");
}

int64_t AxisOf(const Call& call, const Buffer& buffer) {
  const int64_t axis = call.Integer("axis");
  Require(0 <= axis && axis < buffer.rank, "an axis below the rank");
  return axis;
}

std::optional<Buffer> InitialValueOf(const Call& call, std::string_view name,
                                     const Buffer& result) {
  const std::optional<Buffer> initial = call.OptionalOperand(name);
  Require(!initial || SameType(*initial, result), "a result like the operand of its name");
  return initial;
}

}  // namespace jax_aclnn
