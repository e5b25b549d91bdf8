// edge_reduce and edge_dots. They trust their sort, which only sort_segments makes.
#include "args/edges.h"

#include <atomic>
#include <cstring>
#include <limits>

#include "cpu/handlers.h"
#include "cpu/pairs.h"
#include "cpu/runs.h"
#include "host/index.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

// This much of a result is prepared at a time, and is still in the cache when its edges come.
constexpr int64_t kPreparedBytes = 128 << 10;

// The nodes and the edges of one group.
class Graph {
 public:
  Graph(const EdgeArgs& op, Ids senders, Ids receivers, int64_t group, bool* is_named)
      : op_(op),
        group_(group),
        row_bytes_(op.heads * op.width * op.pooled.element_bytes()),
        pairs_{.ids = receivers + group * op.edges,
               .count = op.edges,
               .bound = op.receivers.bound,
               .sources = op.has_senders ? senders + group * op.edges : Ids{},
               .source_bound = op.senders.bound} {
    const int64_t heads = op.weights || op.key_weights || op.dots ? op.heads : 1;
    job_ = {.dtype = op.rows.dtype,
            .reduction = op.dots ? Reduction::kSum : op.reduction,
            .table = Part(op.pooled),
            .rows = Part(op.rows),
            .stride = op.heads * op.width,
            .heads = heads,
            .columns = op.heads * op.width / heads,
            .scales = Part(op.weights),
            .is_named = is_named ? is_named + group * pairs_.bound : nullptr,
            .ties = Part(op.ties),
            .row_keys = Part(op.sender_keys),
            .table_keys = Part(op.receiver_keys),
            .key_scales = Part(op.key_weights),
            .reversed = op.reversed,
            .dots = Part(op.dots)};
    if (!op.sorted) return;
    const auto numbers = [&](const Buffer& all) { return reinterpret_cast<int32_t*>(Part(all)); };
    starts_ = numbers(op.sorted->starts);
    if (!*numbers(op.sorted->in_order)) order_ = numbers(op.sorted->order);
  }

  // This and the next return false if they skipped an edge.
  bool ReduceUnsorted(const Workers& workers) const {
    const int64_t nodes = job_.dots ? 0 : pairs_.bound, grain = GrainFor(row_bytes_);
    ParallelFor(workers, nodes, grain, [&](int64_t node, int64_t end) { Prepare(node, end); });
    const bool all_valid = ReducePairs(workers, job_, pairs_);
    ParallelFor(workers, job_.is_named ? nodes : 0, grain,
                [&](int64_t node, int64_t end) { ClearUnnamed(node, end); });
    return all_valid;
  }

  // Each node and each edge is a unit of work. A node goes with the unit at which it starts.
  bool ReduceSorted(int64_t first_unit, int64_t end_unit) const {
    const int64_t first = NodeAtUnit(first_unit), end = NodeAtUnit(end_unit);
    bool all_valid = starts_[pairs_.bound] == pairs_.count;
    if (job_.reduction == Reduction::kSum && job_.heads == 1 && !job_.row_keys && !job_.dots) {
      return all_valid &
             WithReal(job_.dtype, [&](auto zero) { return SumAsBags<decltype(zero)>(first, end); });
    }
    for (int64_t node = first, next; node < end; node = next) {
      next = job_.dots ? end : std::min(node + CeilDiv(kPreparedBytes, row_bytes_), end);
      Prepare(node, next);
      all_valid &= ReduceAsPairs(node, next);
      if (job_.is_named) ClearUnnamed(node, next);
    }
    return all_valid;
  }

 private:
  char* Part(const std::optional<Buffer>& buffer) const {
    return buffer ? buffer->data + buffer->bytes() / op_.groups * group_ : nullptr;
  }

  int64_t NodeAtUnit(int64_t unit) const {
    const auto is_before = [&](const int32_t& start) { return start + (&start - starts_) < unit; };
    return std::partition_point(starts_, starts_ + pairs_.bound, is_before) - starts_;
  }

  bool RowsAreCached() const { return op_.rows.bytes() / op_.groups <= kCachedTableBytes; }

  template <typename Real>
  Real StartOfExtreme() const {
    return std::numeric_limits<Real>::infinity() * (job_.reduction == Reduction::kMax ? -1 : 1);
  }

  // Gives these nodes the values that their reduction starts from.
  void Prepare(int64_t node, int64_t end) const {
    const int64_t first = node * row_bytes_, bytes = (end - node) * row_bytes_;
    if (job_.dots || op_.start) return;
    if (!job_.is_named) return void(std::memset(job_.table + first, 0, bytes));
    if (job_.ties) std::memset(job_.ties + first, 0, bytes);
    std::fill(job_.is_named + node, job_.is_named + end, false);
    WithReal(job_.dtype, [&]<typename Real>(Real) {
      std::fill_n(reinterpret_cast<Real*>(job_.table + first), bytes / sizeof(Real),
                  StartOfExtreme<Real>());
    });
  }

  void ClearUnnamed(int64_t node, int64_t end) const {
    WithReal(job_.dtype, [&]<typename Real>(Real) {
      const int64_t width = job_.stride;
      const Real start = StartOfExtreme<Real>();
      Real* const best = reinterpret_cast<Real*>(job_.table);
      for (; node < end; ++node) {
        if (best[node * width] == start && !job_.is_named[node])
          std::fill_n(best + node * width, width, 0);
      }
    });
  }

  bool ReduceAsPairs(int64_t node, int64_t end_node) const {
    int32_t ids[kListedPairs], sources[kListedPairs], positions[kListedPairs];
    const int64_t real_bytes = op_.pooled.element_bytes();
    const Scratch<> scratch(job_.dots && job_.row_keys ? 2 * row_bytes_ : 0);
    const char* const per_edge = job_.dots ? job_.dots : job_.scales;
    RowPairs job = job_;
    job.ids = ids, job.sources = sources, job.positions = positions, job.scratch = scratch.get();
    job.fetches_rows = !RowsAreCached();
    int64_t skipped = 0;
    for (int64_t at = starts_[node], end; at < starts_[end_node]; at = end) {
      end = std::min<int64_t>(at + kListedPairs, starts_[end_node]);
      // The loops are apart, so that a mispredicted end of a node holds up no read of a sender.
      for (int64_t k = at; k < end; node += k == starts_[node + 1]) {
        for (const int64_t stop = std::min<int64_t>(starts_[node + 1], end); k < stop; ++k)
          ids[k - at] = node;
      }
      int64_t kept = 0;
      for (int64_t k = at; k < end; ++k) {
        const int64_t edge = order_ ? order_[k] : k, sender = pairs_.sources[edge];
        if (per_edge) __builtin_prefetch(per_edge + edge * job.heads * real_bytes, 0, 2);
        if (__builtin_expect(!InRange(sender, pairs_.source_bound), false)) continue;
        ids[kept] = ids[k - at], sources[kept] = sender, positions[kept++] = edge;
      }
      job.count = kept, skipped += end - at - kept;
      ActiveKernels().reduce_pairs(job);
    }
    return skipped == 0;
  }

  // With one head and no keys, a node's edges are a bag.
  template <typename Real>
  bool SumAsBags(int64_t first_node, int64_t end_node) const {
    const Real* const weights = reinterpret_cast<const Real*>(job_.scales);
    const Ids senders = pairs_.sources;
    const int32_t* const order = order_;
    const int64_t bound = pairs_.source_bound;
    const RunSums job = {.dtype = job_.dtype,
                         .table = job_.rows,
                         .row_bytes = job_.stride * SizeOf(job_.dtype),
                         .is_cached = RowsAreCached(),
                         .pooled = job_.table,
                         .pooled_stride_bytes = row_bytes_,
                         .widens = true,
                         .continues = op_.start.has_value()};
    RunLists<Real> lists;
    bool all_valid = true;
    for (int64_t first = first_node, end; first < end_node; first = end) {
      const int32_t* const starts = starts_ + first;
      const int64_t most = std::min(end_node - first, kListedRows);
      const int64_t nodes =
          std::upper_bound(starts + 2, starts + most + 1, starts[0] + kListedRows) - starts - 1;
      const int64_t count = starts[nodes] - starts[0];
      lists.Reserve(count, nodes);
      int64_t* const rows = lists.rows.data();
      bool are_valid = true;
      for (int64_t k = 0; k < count; ++k) {
        const int64_t edge = order ? order[starts[0] + k] : starts[0] + k;
        are_valid &= InRange(rows[k] = senders[edge], bound);
        if (weights) lists.weights[k] = weights[edge];
      }
      for (int64_t node = 0, k = 0, kept = 0; node < nodes; ++node) {
        const int64_t node_end = starts[node + 1] - starts[0];
        for (; !are_valid && k < node_end; ++k) {
          lists.weights[kept] = lists.weights[k];
          rows[kept] = rows[k];
          kept += InRange(rows[k], bound);
        }
        lists.ends[node] = are_valid ? node_end : kept;
      }
      lists.Sum(job, first, nodes, weights, false);
      all_valid &= are_valid;
      end = first + nodes;
    }
    return all_valid;
  }

  const EdgeArgs& op_;
  const int64_t group_, row_bytes_;
  const PairIds pairs_;
  RowPairs job_;
  const int32_t *order_ = nullptr, *starts_ = nullptr;  // The order is null if the edges are in it.
};

void WalkEdges(const Workers& workers, const EdgeArgs& op) {
  const Index senders(op.senders), receivers(op.receivers);
  const int64_t units = op.receivers.bound + op.edges;
  std::atomic<bool> all_valid = op.pooled.size() > 0 && op.rows.size() > 0;
  const bool orders = all_valid && !op.dots && op.reduction != Reduction::kSum;
  const Scratch<bool> is_named(orders ? op.groups * op.receivers.bound : 0);
  const auto graph = [&](int64_t group) {
    return Graph(op, senders.ids(), receivers.ids(), group, is_named.get());
  };
  const int64_t unit_bytes = op.heads * op.width * op.pooled.element_bytes() + kCacheLineBytes;
  if (all_valid && op.sorted) {
    ParallelFor(workers, op.groups * units, GrainFor(unit_bytes), [&](int64_t unit, int64_t end) {
      for (int64_t group = unit / units; group * units < end; ++group) {
        if (!graph(group).ReduceSorted(unit - group * units, end - group * units))
          all_valid = false;
      }
    });
  } else if (all_valid) {
    const Workers& inner = op.groups < workers.threads() ? workers : CallingThread();
    ParallelFor(workers, op.groups, GrainFor(units * unit_bytes), [&](int64_t group, int64_t end) {
      for (; group < end; ++group) {
        if (!graph(group).ReduceUnsorted(inner)) all_valid = false;
      }
    });
  }
  if (all_valid) return;
  if (op.has_senders) senders.Check(workers);
  receivers.Check(workers);
}

}  // namespace

void EdgeReduce(const HostCall& call) {
  const EdgeArgs op = EdgeArgs::OfReduce(call);
  for (const auto& result : {std::optional(op.pooled), op.ties}) {
    if (!result) continue;
    // With no row to read, no kernel runs.
    op.start || op.rows.size() == 0 ? Initialize(call.workers(), *result, op.start)
                                    : void(PrepareResult(*result));
  }
  WalkEdges(call.workers(), op);
}

void EdgeDots(const HostCall& call) {
  const EdgeArgs op = EdgeArgs::OfDots(call);
  FillZero(call.workers(), op.dots->data, op.dots->bytes());
  WalkEdges(call.workers(), op);
}

}  // namespace jax_aclnn::cpu
