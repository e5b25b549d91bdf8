// The operands of embedding and index_add, checked. Every back end starts from these.
#pragma once

#include "ops/axes.h"
#include "ops/index.h"

namespace jax_aclnn {

// table [*groups, bound, *row], index [*groups, *count] and values [*groups, *count, *row], where
// the attribute "axis" counts the group axes. The index broadcasts along those.
struct Rows {
  // embedding(table, index) -> values
  static Rows OfEmbedding(const Call& call);
  // index_add(initial or None, index, values) -> table. A half table also takes float32 values.
  static Rows OfIndexAdd(const Call& call);

  Ids IdsOfGroup(int64_t group) const { return index.ids() + index_offsets.At(group)[0]; }

  Buffer table, values;
  std::optional<Buffer> initial;  // Often the table's own memory. Absent, sums start from zero.
  int64_t axis, groups, bound, count, width;
  Index index;
  Axes<1> index_offsets;

 private:
  Rows(const Call& call, const Buffer& table, const Buffer& values, bool adds);
};

// The attribute "axis", which must name an axis of `buffer`.
int64_t AxisOf(const Call& call, const Buffer& buffer);

// Operand 0, which must be like the result if it is present.
std::optional<Buffer> InitialValueOf(const Call& call);

}  // namespace jax_aclnn
