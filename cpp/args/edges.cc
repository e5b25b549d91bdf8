#include "args/edges.h"

#include <algorithm>
#include <limits>

namespace jax_aclnn {
namespace {

// That of the nodes, which the heads and the width follow.
int64_t NodeAxis(const Call& call, const Buffer& rows, const Buffer& pooled) {
  const int64_t axis = AxisOf(call, rows);
  Require(rows.rank == axis + 3 && IsFloat(rows.dtype), "rows of floats, in heads");
  Require(pooled.rank > axis && SameAxes(pooled, 0, rows, 0, axis) &&
              pooled.Count(axis + 1, pooled.rank) == rows.Count(axis + 1, rows.rank) &&
              pooled.dtype == Widened(rows.dtype),
          "a widened pooled row for each node");
  return axis;
}

}  // namespace

SortedSegments SortedSegments::OfResults(const Call& call) {
  return {call.Operand("ids"), call.Result("order"), call.Result("starts"),
          call.Result("in_order")};
}

SortedSegments SortedSegments::OfOperands(const Call& call, const Buffer& ids) {
  return {ids, call.Operand("order"), call.Operand("starts"), call.Operand("in_order")};
}

SortedSegments::SortedSegments(const Buffer& ids, const Buffer& order, const Buffer& starts,
                               const Buffer& in_order)
    : ids(ids), order(order), starts(starts), in_order(in_order) {
  RequireIdDtype(ids);
  const int64_t axis = ids.rank - 1;
  Require(axis >= 0 && SameShape(order, ids) && starts.rank == ids.rank && starts.dims[axis] > 0 &&
              SameAxes(starts, 0, ids, 0, axis) && in_order.rank == axis &&
              SameAxes(in_order, 0, ids, 0, axis),
          "a sort of the shape of its ids");
  Require(
      order.dtype == Dtype::kInt32 && starts.dtype == order.dtype && in_order.dtype == order.dtype,
      "a sort in int32");
  groups = ids.Count(0, axis);
  count = ids.dims[axis];
  bound = starts.dims[axis] - 1;
  Require(count <= std::numeric_limits<int32_t>::max(), "fewer than 2^31 edges");
}

EdgeArgs EdgeArgs::OfReduce(const Call& call) {
  EdgeArgs op(call, call.Result("pooled"));
  op.weights = call.OptionalOperand("weights");
  op.start = InitialValueOf(call, "start", op.pooled);
  op.ties = call.OptionalResult("ties");
  const bool orders = op.reduction == Reduction::kMax || op.reduction == Reduction::kMin;
  Require(op.IsPerEdge(op.weights), "a widened weight for each edge and head");
  Require(orders ? !op.sender_keys && !op.start : op.reduction == Reduction::kSum && !op.ties,
          "a sum with no ties, or a maximum or a minimum with no keys and no start");
  Require(!op.ties || SameType(*op.ties, op.pooled), "ties like the pooled rows");
  return op;
}

EdgeArgs EdgeArgs::OfDots(const Call& call) {
  EdgeArgs op(call, call.Operand("pooled"));
  op.dots = call.Result("dots");
  Require(op.IsPerEdge(op.dots) && op.rows.dtype == op.pooled.dtype,
          "widened rows, and a dot for each edge and head");
  return op;
}

EdgeArgs::EdgeArgs(const Call& call, const Buffer& pooled)
    : rows(call.Operand("rows")),
      pooled(pooled),
      axis(NodeAxis(call, rows, pooled)),
      groups(rows.Count(0, axis)),
      heads(rows.dims[axis + 1]),
      width(rows.dims[axis + 2]),
      has_senders(call.OptionalOperand("senders")),
      senders(IndexArg::Of(call, rows.dims[axis], axis, has_senders ? "senders" : "receivers")),
      receivers(IndexArg::Of(call, pooled.dims[axis], axis, "receivers")),
      reduction(call.Choice("reduce", kReductionNames).value),
      reversed(call.Integer("reversed") == 1),
      sender_keys(call.OptionalOperand("sender_keys")),
      receiver_keys(call.OptionalOperand("receiver_keys")),
      key_weights(call.OptionalOperand("key_weights")) {
  const Buffer& ids = senders.buffer;
  if (call.OptionalOperand("order")) sorted = SortedSegments::OfOperands(call, receivers.buffer);
  Require(ids.rank == axis + 1 && SameAxes(ids, 0, rows, 0, axis) &&
              SameShape(ids, receivers.buffer) && (!sorted || sorted->bound == receivers.bound),
          "a sender and a receiver for each edge, and a segment for each node");
  edges = ids.dims[axis];
  Require(has_senders || (!sorted && senders.bound == edges), "senders, or a row for each edge");
  Require(std::max(senders.bound, receivers.bound) <= INT32_MAX, "fewer than 2^31 nodes");
  Require(sender_keys ? rows.dtype == pooled.dtype && SameType(*sender_keys, rows) &&
                            receiver_keys && receiver_keys->dtype == pooled.dtype &&
                            receiver_keys->size() == pooled.size() && IsPerEdge(key_weights)
                      : !receiver_keys && !key_weights,
          "widened keys for both ends of the edges, or none");
}

bool EdgeArgs::IsPerEdge(const std::optional<Buffer>& buffer) const {
  return !buffer ||
         (buffer->rank == axis + 2 && SameAxes(*buffer, 0, senders.buffer, 0, axis + 1) &&
          buffer->dims[axis + 1] == heads && buffer->dtype == pooled.dtype);
}

SoftmaxArgs::SoftmaxArgs(const Call& call)
    : logits(call.Operand("logits")),
      shares(call.Result("shares")),
      axis(AxisOf(call, logits)),
      groups(logits.Count(0, axis)),
      count(logits.dims[axis]),
      heads(logits.Count(axis + 1, logits.rank)),
      index(IndexArg::Of(call, call.Integer("bound"), axis)) {
  Require(logits.dtype == Dtype::kFloat32 && SameType(shares, logits) &&
              index.buffer.rank == axis + 1 && SameAxes(index.buffer, 0, logits, 0, axis + 1),
          "float32 logits and shares for each id");
  Require(index.bound <= INT32_MAX, "fewer than 2^31 segments");
}

}  // namespace jax_aclnn
