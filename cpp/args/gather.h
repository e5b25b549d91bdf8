// The operands of gather, scatter_add and scatter, checked.
#pragma once

#include "args/common.h"

namespace jax_aclnn {

// All three have one rank, and `values` has the shape that is walked. The index broadcasts to it.
// Off `axis`, the table is cropped to it or, where its size is 1, broadcast. The index of a scatter
// may name whole rows. Otherwise only vmap broadcasts, on the leading axes that the attribute
// "mapped_axes" counts.
struct GatherArgs {
  // table ids -> values
  static GatherArgs OfGather(const Call& call);
  // table? ids values -> table
  static GatherArgs OfScatterAdd(const Call& call);
  // The same, by the attribute "reduce". Unless "include_self" is 1, a cell that an id names starts
  // from the last of its values. The table does not broadcast.
  static GatherArgs OfScatter(const Call& call);

  Buffer table, values;
  std::optional<Buffer> initial;  // Often the table's own memory. Absent, it starts as zeros.
  int64_t axis, bound;
  IndexArg index;
  bool table_broadcasts = false;
  Reduction reduction = Reduction::kSum;
  bool includes_self = true;

 private:
  GatherArgs(const Call& call, const Buffer& table, const Buffer& values,
             std::optional<Buffer> initial);
};

}  // namespace jax_aclnn
