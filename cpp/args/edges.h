// The operands of sort_segments, edge_reduce, edge_dots and segment_softmax, checked.
#pragma once

#include "args/common.h"

namespace jax_aclnn {

// A stable sort of ids [*groups, count] into `bound` segments, in int32. Segment r holds the
// positions order[starts[r]] up to order[starts[r + 1]], and ids outside [0, bound) are in none.
// Where in_order [*groups] is 1, order[k] stands for k, and is neither written nor read.
struct SortedSegments {
  // ids -> order starts in_order
  static SortedSegments OfResults(const Call& call);
  // The operands of those names, which sort these ids.
  static SortedSegments OfOperands(const Call& call, const Buffer& ids);

  Buffer ids, order, starts, in_order;
  int64_t groups, count, bound;

 private:
  SortedSegments(const Buffer& ids, const Buffer& order, const Buffer& starts,
                 const Buffer& in_order);
};

// EDGES: rows [*groups, nodes, heads, width]; senders and receivers [*groups, edges]; and
// optionally the sort of the receivers, and KEYS. An edge with a bad id at either end is skipped or
// raises.
//
// KEYS: sender_keys like `rows`, receiver_keys like `pooled`, and key_weights? like `weights`. An
// edge then counts only in the columns where key weight * its sender's key is NaN or equals its
// receiver's key. If the attribute "reversed" is 1, the two keys swap those roles.
//
// All floats but `rows` are widened, and with KEYS or for dots so is that.
struct EdgeArgs {
  // EDGES weights? [*groups, edges, heads] start? -> pooled [*groups, bound, heads, width] ties?
  // `pooled` is the attribute "reduce" ("sum", "max" or "min") of weight * row over each node's
  // edges, in order, or zero if it has none. Only a sum takes KEYS, or a `start` to add to.
  // `ties` counts the edges that equal a maximum or a minimum, or are NaN.
  static EdgeArgs OfReduce(const Call& call);
  // EDGES pooled -> dots [*groups, edges, heads], each sender's row times its receiver's.
  static EdgeArgs OfDots(const Call& call);

  Buffer rows, pooled;
  int64_t axis, groups, edges, heads, width;
  // Without senders there is no sort, and edge k comes from row k. `senders` then has only a bound.
  bool has_senders;
  IndexArg senders, receivers;
  std::optional<SortedSegments> sorted;
  Reduction reduction;
  bool reversed;
  std::optional<Buffer> start, weights, sender_keys, receiver_keys, key_weights, ties, dots;

 private:
  EdgeArgs(const Call& call, const Buffer& pooled);
  bool IsPerEdge(const std::optional<Buffer>& buffer) const;
};

// logits [*groups, count, heads] ids [*groups, count] -> shares, in float32: the softmax within
// each of the attribute "bound" segments. A skipped id, and a segment that is all -inf, get zeros.
struct SoftmaxArgs {
  explicit SoftmaxArgs(const Call& call);

  Buffer logits, shares;
  int64_t axis, groups, count, heads;
  IndexArg index;
};

}  // namespace jax_aclnn
