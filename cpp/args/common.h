// The operands and attributes that several ops have.
//
// Nothing in this folder reads the contents of a buffer, which may be on a device.
#pragma once

#include "core/call.h"

namespace jax_aclnn {

// Ids that should lie in [0, bound).
struct IndexArg {
  // The operand "ids", and the attribute "out_of_range".
  static IndexArg Of(const Call& call, int64_t bound, int64_t hidden_axes,
                     std::string_view operand = "ids");
  // The operand "ids", where those out of range are padding.
  static IndexArg Padded(const Call& call, int64_t bound, std::string_view operand = "ids");

  Buffer buffer;
  int64_t bound;
  int64_t hidden_axes;  // Leading axes that an error leaves out of a position, if their size is 1.
  OutOfRange out_of_range;
};

void RequireIdDtype(const Buffer& buffer);

// The attribute "axis", which must name an axis of `buffer`.
int64_t AxisOf(const Call& call, const Buffer& buffer);

// The operand that has a result's name, if any. It is like the result, and often its own memory.
std::optional<Buffer> InitialValueOf(const Call& call, std::string_view name, const Buffer& result);

}  // namespace jax_aclnn
