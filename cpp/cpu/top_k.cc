// top_k. Threads take chunks of rows and keep their own best, which are merged at the end. A row's
// score does not depend on who computes it, so neither does the result.
#include "args/top_k.h"

#include <atomic>
#include <numeric>

#include "cpu/best_rows.h"
#include "cpu/handlers.h"
#include "cpu/simd.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

constexpr int64_t kRowsPerChunk = 32 * kScoredRows;
// One pass over the table serves a group of queries. Their values should stay in the second-level
// cache, and the lists of all the threads should stay small.
constexpr int64_t kGroupBytes = 128 << 10, kMostGroupQueries = 256, kListBytes = 16 << 20;

class TopKSearch {
 public:
  explicit TopKSearch(const TopKArgs& op) : op_(op), first_row_(Integers(op.window)[0]) {
    const int64_t count = Integers(op.window)[1];
    Require(!op.bias || !op.bias_by_id || op.bias->size() >= count, "a bias for each id");
    begin_ = std::max<int64_t>(first_row_, 0);
    end_ = std::clamp(first_row_ + count, begin_, std::max(begin_, op.table.dims[0]));
    chunks_ = CeilDiv(end_ - begin_, kRowsPerChunk);
    k_ = std::min(op.k, end_ - begin_);
    // Choose the layout that takes fewer instructions for each row. Outside a panel, each query's
    // dot product ends with a sum across lanes, which costs about four more.
    const int64_t lanes = ActiveKernels().score_lanes;
    in_panels_ =
        CeilDiv(op.query_count, lanes) * op.width < op.query_count * (CeilDiv(op.width, lanes) + 4);
    // Applying a row's bias after its sum would make NaN of an infinite query.
    reads_codes_ = op.bits == 8 && !in_panels_ && op.query_count <= 2 &&
                   std::all_of(Floats(op.queries), Floats(op.queries) + op.queries.size(),
                               [](float value) { return std::abs(value) < 1e30f; });
    if (!op.offsets) return;
    const std::span offsets(Integers(*op.offsets), op.query_count + 1);
    Require(std::ranges::is_sorted(offsets) && offsets.front() >= 0 &&
                offsets.back() <= op.excluded->size(),
            "offsets that rise within the excluded ids");
  }

  void Run(const Workers& workers) const {
    const int64_t threads = workers.threads();
    // With few rows, each thread does better to take whole queries.
    const bool by_queries = chunks_ < 8 * threads && op_.query_count > kQueryPanel;
    int64_t group = std::min({kMostGroupQueries, kGroupBytes / (op_.width * 4),
                              kListBytes / (threads * BestRows::Room(k_) * 8)});
    if (by_queries) group = std::min(group, std::max(op_.query_count / threads, kQueryPanel));
    group = group < kQueryPanel ? std::max<int64_t>(group, 1) : group / kQueryPanel * kQueryPanel;
    ParallelForEach(by_queries ? workers : CallingThread(), CeilDiv(op_.query_count, group),
                    [&](int64_t i) {
                      Search(by_queries ? CallingThread() : workers, i * group,
                             std::min(group, op_.query_count - i * group));
                    });
  }

 private:
  static int32_t* Integers(const Buffer& buffer) { return reinterpret_cast<int32_t*>(buffer.data); }
  static float* Floats(const Buffer& buffer) { return reinterpret_cast<float*>(buffer.data); }

  // It has the layout that RowScores describes.
  Scratch<float> Packed(int64_t first, int64_t count) const {
    const int64_t width = op_.width, size = PaddedWidth(count) * PaddedWidth(width);
    Scratch<float> packed(size);
    std::fill_n(packed.get(), size, 0);
    for (int64_t q = 0; q < count; ++q) {
      const int64_t start = in_panels_ ? q / kQueryPanel * kQueryPanel * width + q % kQueryPanel
                                       : q * PaddedWidth(width);
      for (int64_t d = 0; d < width; ++d)
        packed[start + d * (in_panels_ ? kQueryPanel : 1)] =
            Floats(op_.queries)[(first + q) * width + d];
    }
    return packed;
  }

  std::vector<int32_t> SortedExclusions(int64_t query) const {
    if (!op_.excluded) return {};
    const auto start = [&](int64_t q) {
      return Integers(*op_.excluded) +
             (op_.offsets ? Integers(*op_.offsets)[q] : q * op_.excluded->dims[1]);
    };
    std::vector<int32_t> ids(start(query), start(query + 1));
    std::erase(ids, -1);
    std::sort(ids.begin(), ids.end());
    return ids;
  }

  void Search(const Workers& workers, int64_t first, int64_t count) const {
    const Scratch<float> queries = Packed(first, count);
    std::vector<std::vector<int32_t>> excluded(count);
    for (int64_t q = 0; q < count; ++q) excluded[q] = SortedExclusions(first + q);
    std::vector<BestRows> best(std::min(workers.threads(), CeilDiv(chunks_, 2)),
                               BestRows(excluded, k_, first_row_));
    std::atomic<int64_t> turn = 0;
    ParallelForEach(workers, best.size(),
                    [&](int64_t i) { Scan(queries.get(), count, turn, best[i]); });
    ParallelFor(workers, count, GrainFor(256 * op_.k), [&](int64_t begin, int64_t end) {
      for (int64_t q = begin; q < end; ++q) WriteBest(best, q, first + q);
    });
  }

  // Chunks are visited in a scattered order. If scores rose with the id, each row would otherwise
  // beat all those before it.
  void Scan(const float* queries, int64_t count, std::atomic<int64_t>& turn, BestRows& best) const {
    int64_t step = chunks_ * 0.618;
    while (std::gcd(step, chunks_) != 1) ++step;
    const Scratch<float> scratch(kScoredRows * PaddedWidth(op_.width));
    std::fill_n(scratch.get(), kScoredRows * PaddedWidth(op_.width), 0);
    for (int64_t i = turn++; i < chunks_; i = turn++) {
      const int64_t begin = begin_ + i * step % chunks_ * kRowsPerChunk;
      ActiveKernels().score_rows(
          {.dtype = op_.table.dtype,
           .bits = static_cast<int>(op_.bits),
           .table = op_.table.data,
           .row_bytes = op_.table.dims[1] * op_.table.element_bytes(),
           .width = op_.width,
           .begin = begin,
           .end = std::min(begin + kRowsPerChunk, end_),
           .bias = op_.bias ? Floats(*op_.bias) + (begin - op_.bias_by_id * first_row_) : nullptr,
           .queries = queries,
           .query_count = count,
           .in_panels = in_panels_,
           .reads_codes = reads_codes_,
           .thresholds = best.ThresholdsFrom(begin),
           .offer = BestRows::Offer,
           .lists = &best,
           .scratch = scratch.get()});
    }
  }

  void WriteBest(const std::vector<BestRows>& best, int64_t own, int64_t query) const {
    std::vector<Ranked> all;
    for (const BestRows& each : best)
      all.insert(all.end(), each.list(own).begin(), each.list(own).end());
    BestRows::KeepBest(all, op_.k);
    std::sort(all.begin(), all.end(), std::greater());
    for (int64_t i = 0; i < op_.k; ++i) {
      Floats(op_.scores)[query * op_.k + i] = i < std::ssize(all) ? all[i].score() : -INFINITY;
      Integers(op_.ids)[query * op_.k + i] = i < std::ssize(all) ? all[i].id() : -1;
    }
  }

  const TopKArgs& op_;
  int64_t first_row_, begin_, end_, chunks_, k_;
  bool in_panels_, reads_codes_;
};

}  // namespace

void TopK(const HostCall& call) {
  const TopKArgs op(call);
  if (op.scores.size() > 0) TopKSearch(op).Run(call.workers());
}

}  // namespace jax_aclnn::cpu
