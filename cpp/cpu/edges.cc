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

// All the nodes and edges of one group.
EdgeRun RunOfGroup(const EdgeArgs& op, Ids senders, Ids receivers, int64_t group) {
  const auto part = [&](const std::optional<Buffer>& buffer) {
    return PartOfGroup(buffer, group, op.groups);
  };
  const auto numbers = [&](const Buffer& buffer) {
    return reinterpret_cast<int32_t*>(part(buffer));
  };
  const auto& sorted = op.sorted;
  return {.dtype = op.rows.dtype,
          .reduction = op.reduction,
          .rows = part(op.rows),
          .bound = op.senders.bound,
          .heads = op.heads,
          .width = op.width,
          .senders = senders + group * op.edges,
          .receivers = receivers + group * op.edges,
          .order = sorted && !*numbers(sorted->in_order) ? numbers(sorted->order) : nullptr,
          .starts = sorted ? numbers(sorted->starts) : nullptr,
          .first_node = 0,
          .end_node = op.receivers.bound,
          .first_edge = 0,
          .end_edge = op.edges,
          .continues = op.start || op.dots || !sorted,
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
                       .widens = true,
                       .continues = run.continues};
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

// With a sort, threads divide nodes and edges alike. Without one they divide the edges of dots, and
// otherwise the nodes, for each of which they must read all the receivers.
void WalkEdges(const Workers& workers, const EdgeArgs& op, bool (*kernel)(const EdgeRun&)) {
  const Index senders(op.senders), receivers(op.receivers);
  const int64_t nodes = op.receivers.bound;
  const int64_t units = op.sorted ? nodes + op.edges : op.edges;
  const int64_t row_bytes = op.heads * op.width * op.pooled.element_bytes();
  std::atomic<bool> all_valid = op.pooled.size() > 0 && op.rows.size() > 0;
  const auto run_range = [&](int64_t unit, int64_t end) {
    const Scratch<> scratch(op.dots ? 2 * row_bytes : 0);
    for (int64_t group = unit / units; group * units < end; ++group) {
      EdgeRun run = RunOfGroup(op, senders.ids(), receivers.ids(), group);
      const int64_t first = std::max<int64_t>(unit - group * units, 0);
      const int64_t last = std::min(end - group * units, units);
      if (op.sorted) {
        run.first_node = NodeAtUnit(run, nodes, first), run.end_node = NodeAtUnit(run, nodes, last);
      } else if (op.dots) {
        run.first_edge = first, run.end_edge = last;
      } else {
        run.first_node = static_cast<__int128_t>(nodes) * first / units;
        run.end_node = static_cast<__int128_t>(nodes) * last / units;
      }
      run.scratch = scratch.get();
      if (!kernel(run) || (op.sorted && run.starts[nodes] < op.edges)) all_valid = false;
    }
  };
  int64_t grain = GrainFor(row_bytes + kCacheLineBytes);
  if (!op.sorted && !op.dots) grain = std::max(grain, op.groups * units / workers.threads());
  if (all_valid) ParallelFor(workers, op.groups * units, grain, run_range);
  if (all_valid && op.sorted) return;
  senders.Check(workers);
  receivers.Check(workers);
}

}  // namespace

void EdgeReduce(const HostCall& call) {
  const EdgeArgs op = EdgeArgs::OfReduce(call);
  const Workers& workers = call.workers();
  const bool kernel_clears = op.sorted && !op.start && op.rows.size() > 0;
  for (const auto& result : {std::optional(op.pooled), op.ties}) {
    if (result)
      kernel_clears ? void(PrepareResult(*result)) : Initialize(workers, *result, op.start);
  }
  const bool are_bags = op.reduction == Reduction::kSum && op.heads == 1 && !op.sender_keys;
  const auto sum = op.rows.dtype == Dtype::kFloat64 ? SumAsBags<double> : SumAsBags<float>;
  WalkEdges(workers, op, are_bags && op.sorted ? sum : ActiveKernels().reduce_edges);
}

void EdgeDots(const HostCall& call) {
  const EdgeArgs op = EdgeArgs::OfDots(call);
  FillZero(call.workers(), op.dots->data, op.dots->bytes());
  WalkEdges(call.workers(), op, ActiveKernels().dot_edges);
}

}  // namespace jax_aclnn::cpu
