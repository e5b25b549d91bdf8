// edge_reduce and edge_dots. They trust their sort, which only sort_segments makes.
#include "args/edges.h"

#include <atomic>

#include "cpu/handlers.h"
#include "cpu/runs.h"
#include "host/index.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

char* PartOfGroup(const std::optional<Buffer>& buffer, int64_t group, int64_t groups) {
  return buffer ? buffer->data + buffer->bytes() / groups * group : nullptr;
}

// All the nodes of one group.
EdgeRun RunOfGroup(const EdgeArgs& op, Ids senders, int64_t group) {
  const SortedSegments& sorted = op.sorted;
  const auto part = [&](const std::optional<Buffer>& buffer) {
    return PartOfGroup(buffer, group, sorted.groups);
  };
  const auto numbers = [&](const Buffer& buffer) {
    return reinterpret_cast<int32_t*>(part(buffer));
  };
  return {.dtype = op.rows.dtype,
          .reduction = op.reduction,
          .rows = part(op.rows),
          .bound = op.senders.bound,
          .heads = op.heads,
          .width = op.width,
          .senders = senders + group * sorted.count,
          .order = *numbers(sorted.in_order) ? nullptr : numbers(sorted.order),
          .starts = numbers(sorted.starts),
          .first_node = 0,
          .end_node = sorted.bound,
          .weights = part(op.weights),
          .sender_keys = part(op.sender_keys),
          .receiver_keys = part(op.receiver_keys),
          .key_weights = part(op.key_weights),
          .reversed = op.reversed,
          .pooled = part(op.pooled),
          .ties = part(op.ties),
          .dots = part(op.dots),
          .scratch = nullptr};
}

// Each node and each edge is a unit of work. This is the first node that starts at or after `unit`.
int64_t NodeAtUnit(const EdgeRun& run, int64_t nodes, int64_t unit) {
  const auto is_before = [&](const int32_t& start) { return start + (&start - run.starts) < unit; };
  return std::partition_point(run.starts, run.starts + nodes, is_before) - run.starts;
}

// With one head and no keys, a node's edges are a bag.
template <typename Real>
bool SumAsBags(const EdgeRun& given) {
  const EdgeRun run = given;
  const Real* const weights = reinterpret_cast<const Real*>(run.weights);
  const int64_t row_bytes = run.width * SizeOf(run.dtype);
  const RunSums job = {.dtype = run.dtype,
                       .table = run.rows,
                       .row_bytes = row_bytes,
                       .is_cached = run.bound * row_bytes <= kCachedTableBytes,
                       .pooled = run.pooled,
                       .pooled_stride_bytes = run.width * int64_t{sizeof(Real)},
                       .widens = true};
  RunLists<Real> lists;
  bool all_valid = true;
  for (int64_t first = run.first_node, end; first < run.end_node; first = end) {
    const int32_t* const starts = run.starts + first;
    const int64_t most = std::min(run.end_node - first, kListedRows);
    const int64_t nodes =
        std::upper_bound(starts + 2, starts + most + 1, starts[0] + kListedRows) - starts - 1;
    const int64_t count = starts[nodes] - starts[0];
    lists.Reserve(count, nodes);
    int64_t* const rows = lists.rows.data();
    bool are_valid = true;
    for (int64_t k = 0; k < count; ++k) {
      const int64_t edge = run.order ? run.order[starts[0] + k] : starts[0] + k;
      are_valid &= InRange(rows[k] = run.senders[edge], run.bound);
      if (weights) lists.weights[k] = weights[edge];
    }
    for (int64_t node = 0, k = 0, kept = 0; node < nodes; ++node) {
      const int64_t node_end = starts[node + 1] - starts[0];
      for (; !are_valid && k < node_end; ++k) {
        lists.weights[kept] = lists.weights[k];
        rows[kept] = rows[k];
        kept += InRange(rows[k], run.bound);
      }
      lists.ends[node] = are_valid ? node_end : kept;
    }
    lists.Sum(job, first, nodes, weights, false);
    all_valid &= are_valid;
    end = first + nodes;
  }
  return all_valid;
}

void WalkEdges(const Workers& workers, const EdgeArgs& op, bool (*kernel)(const EdgeRun&)) {
  const Index senders(op.senders), receivers(op.receivers);
  const int64_t nodes = op.sorted.bound, units = nodes + op.sorted.count;
  const int64_t row_bytes = op.heads * op.width * op.pooled.element_bytes();
  std::atomic<bool> all_valid = op.pooled.size() > 0 && op.rows.size() > 0;
  const auto run_range = [&](int64_t unit, int64_t end) {
    const Scratch<> scratch(op.dots ? 2 * row_bytes : 0);
    for (int64_t group = unit / units; group * units < end; ++group) {
      EdgeRun run = RunOfGroup(op, senders.ids(), group);
      run.first_node = NodeAtUnit(run, nodes, unit - group * units);
      run.end_node = NodeAtUnit(run, nodes, end - group * units);
      run.scratch = scratch.get();
      if (!kernel(run) || run.starts[nodes] < op.sorted.count) all_valid = false;
    }
  };
  if (all_valid) {
    ParallelFor(workers, op.sorted.groups * units, GrainFor(row_bytes + kCacheLineBytes),
                run_range);
  }
  if (all_valid) return;
  senders.Check(workers);
  receivers.Check(workers);
}

}  // namespace

void EdgeReduce(const HostCall& call) {
  const EdgeArgs op = EdgeArgs::OfReduce(call);
  PrepareResult(op.pooled);
  if (op.ties) PrepareResult(*op.ties);
  if (op.rows.size() == 0) {  // No kernel runs, because there is no row to read.
    FillZero(call.workers(), op.pooled.data, op.pooled.bytes());
    if (op.ties) FillZero(call.workers(), op.ties->data, op.ties->bytes());
  }
  const bool are_bags = op.reduction == Reduction::kSum && op.heads == 1 && !op.sender_keys;
  const auto sum = op.rows.dtype == Dtype::kFloat64 ? SumAsBags<double> : SumAsBags<float>;
  WalkEdges(call.workers(), op, are_bags ? sum : ActiveKernels().reduce_edges);
}

void EdgeDots(const HostCall& call) {
  const EdgeArgs op = EdgeArgs::OfDots(call);
  FillZero(call.workers(), op.dots->data, op.dots->bytes());
  WalkEdges(call.workers(), op, ActiveKernels().dot_edges);
}

}  // namespace jax_aclnn::cpu
