// Kernels that reduce, for each node, the rows that its edges bring.
#include "cpu/kernels/caches.h"
#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

// Reads the edges of one node after another, fetching ahead across their boundaries.
template <typename T>
class EdgeReader {
 public:
  using Real = Wide<T>;

  INLINE explicit EdgeReader(const EdgeRun& run)
      : run_(run),
        row_(run.heads * run.width),
        last_((run.starts ? run.starts[run.end_node] : run.end_edge) - 1) {}

  // Calls body(edge, offset of its sender's row) for the sorted edges [at, end), in order.
  template <typename Body>
  INLINE void ForEdges(int64_t at, int64_t end, const Body& body) {
    const RowPrefetcher rows(run_.rows, row_ * sizeof(T), row_ * sizeof(T));
    const RowPrefetcher keys(run_.sender_keys, row_ * sizeof(T), row_ * sizeof(T));
    const bool has_own_keys = run_.sender_keys && run_.sender_keys != run_.rows;
    for (; at < end; ++at) {
      if (run_.order) PrefetchEdge(run_.order[Min(at + 3 * kAhead, last_)]);
      const int64_t next = run_.senders[EdgeAt(Min(at + kAhead, last_))];
      rows(next);
      if (has_own_keys) keys(next);
      const int64_t edge = EdgeAt(at), sender = run_.senders[edge];
      if (__builtin_expect(InRange(sender, run_.bound), true)) {
        body(edge, sender * row_);
      } else {
        all_valid_ = false;
      }
    }
  }

  // 1 if there are no weights.
  INLINE Real WeightOf(const char* weights, int64_t edge, int64_t head) const {
    return weights ? reinterpret_cast<const Real*>(weights)[edge * run_.heads + head] : 1;
  }

  // Calls body(i, lanes, message(i, lanes) where the keys tie and else zero) across one head.
  template <typename Message, typename Body>
  INLINE void ForTies(int64_t edge, int64_t head, int64_t sent, int64_t received,
                      const Message& message, const Body& body) const {
    const Real* const senders = reinterpret_cast<const Real*>(run_.sender_keys) + sent;
    const Real* const receivers = reinterpret_cast<const Real*>(run_.receiver_keys) + received;
    const Real* const own = (run_.reversed ? receivers : senders) + head * run_.width;
    const Real* const best = (run_.reversed ? senders : receivers) + head * run_.width;
    const Real weight = WeightOf(run_.key_weights, edge, head);
    ForLanes<Real>(run_.width, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      const auto key = weight * Load(lanes, own + i), value = message(i, lanes);
      body(i, lanes, ((key == Load(lanes, best + i)) | (key != key)) ? value : decltype(value){});
    });
  }

  INLINE bool all_valid() const { return all_valid_; }

 private:
  static constexpr int64_t kAhead = 12;

  INLINE int64_t EdgeAt(int64_t at) const { return run_.order ? run_.order[at] : at; }

  INLINE void PrefetchEdge(int64_t edge) const {
    __builtin_prefetch((run_.senders + edge).data);
    const int64_t offset = edge * run_.heads * sizeof(Real);
    if (run_.weights) __builtin_prefetch(run_.weights + offset);
    if (run_.key_weights) __builtin_prefetch(run_.key_weights + offset);
    if (run_.dots) __builtin_prefetch(run_.dots + offset, /*for writing=*/1);
  }

  const EdgeRun run_;
  const int64_t row_, last_;
  bool all_valid_ = true;
};

// Clears each node's results, and calls body(reader, edge, head, offset of the sender's row, offset
// of the node's, whether it is the node's first edge) for each of its edges and heads.
template <typename T, typename Body>
INLINE bool ForHeads(const EdgeRun& run, const Body& body) {
  EdgeReader<T> reader(run);
  const int64_t row = run.heads * run.width;
  const int32_t* const starts = run.starts;
  // Without a sort, each step is one edge, and not one node.
  const int64_t end = starts ? run.end_node : run.end_edge;
  for (int64_t step = starts ? run.first_node : run.first_edge; step < end; ++step) {
    const int64_t node = starts ? step : run.receivers[step];
    if (node < run.first_node || node >= run.end_node) continue;
    if (!run.continues) Clear(reinterpret_cast<Wide<T>*>(run.pooled) + node * row, row);
    if (run.ties) Clear(reinterpret_cast<Wide<T>*>(run.ties) + node * row, row);
    bool is_first = true;
    reader.ForEdges(starts ? starts[node] : step, starts ? starts[node + 1] : step + 1,
                    [&](int64_t edge, int64_t sent) INLINE_LAMBDA {
                      for (int64_t head = 0; head < run.heads; ++head) {
                        body(reader, edge, head, sent, node * row, is_first);
                      }
                      is_first = false;
                    });
  }
  return reader.all_valid();
}

template <typename T>
bool SumEdges(const EdgeRun run) {
  using Real = Wide<T>;
  return ForHeads<T>(run, [&](const auto& reader, int64_t edge, int64_t head, int64_t sent,
                              int64_t received, bool) INLINE_LAMBDA {
    const T* const row = reinterpret_cast<const T*>(run.rows) + sent + head * run.width;
    Real* const sums = reinterpret_cast<Real*>(run.pooled) + received + head * run.width;
    const Real weight = reader.WeightOf(run.weights, edge, head);
    const auto message = [&](int64_t i, auto lanes)
                             INLINE_LAMBDA { return weight * Load(lanes, row + i); };
    const auto add = [&](int64_t i, auto lanes, auto value)
                         INLINE_LAMBDA { Store(sums + i, Load(lanes, sums + i) + value); };
    if constexpr (!kIsHalf<T>) {
      if (run.sender_keys) return reader.ForTies(edge, head, sent, received, message, add);
    }
    ForLanes<Real>(run.width,
                   [&](int64_t i, auto lanes) INLINE_LAMBDA { add(i, lanes, message(i, lanes)); });
  });
}

template <typename T, bool kIsMax>
bool ExtremeOfEdges(const EdgeRun run) {
  using Real = Wide<T>;
  return ForHeads<T>(run, [&](const auto& reader, int64_t edge, int64_t head, int64_t sent,
                              int64_t received, bool is_first) INLINE_LAMBDA {
    const T* const row = reinterpret_cast<const T*>(run.rows) + sent + head * run.width;
    const int64_t cell = received + head * run.width;
    Real* const best = reinterpret_cast<Real*>(run.pooled) + cell;
    Real* const ties = reinterpret_cast<Real*>(run.ties);
    const Real weight = reader.WeightOf(run.weights, edge, head);
    ForLanes<Real>(run.width, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      const auto value = weight * Load(lanes, row + i);
      const auto holder = is_first ? value : Load(lanes, best + i);
      const auto wins = Beats<kIsMax>(value, holder);
      Store(best + i, wins ? value : holder);
      if (!ties) return;
      const auto count = Load(lanes, ties + cell + i), one = Splat(lanes, Real{1});
      Store(ties + cell + i, wins                                     ? one
                             : ((value == holder) | (value != value)) ? count + one
                                                                      : count);
    });
  });
}

bool ReduceEdges(const EdgeRun& run) {
  return WithFloat(run.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    if (run.reduction == Reduction::kMax) return ExtremeOfEdges<T, true>(run);
    if (run.reduction == Reduction::kMin) return ExtremeOfEdges<T, false>(run);
    return SumEdges<T>(run);
  });
}

template <typename Real>
bool DotEdgesOf(const EdgeRun run) {
  return ForHeads<Real>(run, [&](const auto& reader, int64_t edge, int64_t head, int64_t sent,
                                 int64_t received, bool) INLINE_LAMBDA {
    const Real* const row = reinterpret_cast<const Real*>(run.rows) + sent + head * run.width;
    const Real* const pooled = reinterpret_cast<Real*>(run.pooled) + received + head * run.width;
    Real& dot = reinterpret_cast<Real*>(run.dots)[edge * run.heads + head];
    if (!run.sender_keys) return void(dot = Dot(row, pooled, run.width));
    // The products wait in memory, so that every SIMD level adds them in one order.
    Real* const products = reinterpret_cast<Real*>(run.scratch);
    reader.ForTies(
        edge, head, sent, received,
        [&](int64_t i, auto lanes)
            INLINE_LAMBDA { return Load(lanes, row + i) * Load(lanes, pooled + i); },
        [&](int64_t i, auto, auto product) INLINE_LAMBDA { Store(products + i, product); });
    dot = Dot(products, products + run.width, run.width);
  });
}

template <typename Real>
bool DotEdgesWithOnes(const EdgeRun& run) {
  for (int64_t i = 0; i < run.width; ++i) reinterpret_cast<Real*>(run.scratch)[run.width + i] = 1;
  return DotEdgesOf<Real>(run);
}

bool DotEdges(const EdgeRun& run) {
  return run.dtype == Dtype::kFloat32 ? DotEdgesWithOnes<float>(run)
                                      : DotEdgesWithOnes<double>(run);
}

}  // namespace

void KERNEL_LEVEL::ListEdges(Kernels& kernels) {
  kernels.reduce_edges = ReduceEdges;
  kernels.dot_edges = DotEdges;
}

}  // namespace jax_aclnn
