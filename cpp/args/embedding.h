// The operands of embedding, index_add and index_copy, checked.
#pragma once

#include "args/common.h"
#include "core/axes.h"

namespace jax_aclnn {

// table [*groups, bound, *row], ids [*groups, *count] and values [*groups, *count, *row], where
// the attribute "axis" counts the group axes. The ids broadcast along those.
struct EmbeddingArgs {
  // table ids fill? -> values
  static EmbeddingArgs OfEmbedding(const Call& call);
  // table? ids values -> table. A half table also takes float32 values.
  static EmbeddingArgs OfIndexAdd(const Call& call);
  // table? ids values -> table. The last write to a row wins.
  static EmbeddingArgs OfIndexCopy(const Call& call);

  Buffer table, values;
  std::optional<Buffer> initial;  // Often the table's own memory. Absent, it starts as zeros.
  std::optional<Buffer> fill;     // The value that a skipped id reads, if that is not zero.
  int64_t axis, groups, bound, count, width;
  IndexArg index;
  Axes<1> group_starts;  // Where each group's ids begin.

 private:
  EmbeddingArgs(const Call& call, const Buffer& table, const Buffer& values, bool may_widen);
};

}  // namespace jax_aclnn
