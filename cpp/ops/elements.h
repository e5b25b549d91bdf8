// The operands of gather and scatter_add, checked. Every back end starts from these.
#pragma once

#include "ops/index.h"

namespace jax_aclnn {

// All three have one rank, and `values` has the shape that is walked. The index broadcasts to it.
// Off `axis`, the table is cropped to it or, where its size is 1, broadcast. Only vmap broadcasts,
// on the leading axes that the attribute "mapped_axes" counts.
struct Elements {
  // gather(table, index) -> values
  static Elements OfGather(const Call& call);
  // scatter_add(initial or None, index, values) -> table
  static Elements OfScatterAdd(const Call& call);

  Buffer table, values;
  std::optional<Buffer> initial;  // Often the table's own memory. Absent, sums start from zero.
  int64_t axis, bound;
  Index index;
  bool table_broadcasts = false;

 private:
  Elements(const Call& call, const Buffer& table, const Buffer& values,
           std::optional<Buffer> initial);
};

}  // namespace jax_aclnn
