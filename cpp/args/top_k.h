// The operands of top_k, checked.
#pragma once

#include "core/call.h"

namespace jax_aclnn {

// table queries window [bias] [excluded] [offsets] -> scores ids.
//
// `window` is int32 (first, count): id i names row first + i of the table, for i in [0, count).
// Rows outside the table are another device's, so `first` may be negative. `bias` is float32, with
// a value for each id if `bias_by_id`, and else for each row. `excluded` has int32 ids: a row for
// each query, or one list that `offsets` cut up. If `bits` is not 0, the table is quantized.
struct TopKArgs {
  explicit TopKArgs(const Call& call);

  Buffer table, queries, window, scores, ids;
  std::optional<Buffer> bias, excluded, offsets;
  int64_t bits, width, query_count, k;
  bool bias_by_id;
};

}  // namespace jax_aclnn
