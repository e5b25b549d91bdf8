#include "cpu/row_sum.h"

#include <vector>

#include "cpu/memory.h"
#include "cpu/simd.h"
#include "cpu/sorted_ids.h"

namespace jax_aclnn {
namespace {

// The sums of one tile of columns stay in the first-level cache.
constexpr int64_t kMostTileBytes = 16 << 10;
// Threads that share rows by columns need this much of each row to keep memory efficient.
constexpr int64_t kFewestTileBytes = 1 << 10;
// A half table is widened whole only if it has at most this many rows for each id.
constexpr int64_t kMostStagedRowsPerId = 2;

// Costs for each id, as the number of bytes that one thread could add in that time.
constexpr int64_t kDirectCost = 16, kSortedCost = 120, kSortPassCost = 50;

int64_t RowBytes(const RowSum& sum) { return sum.terms.width * SizeOf(sum.terms.dtype); }

// Columns for each of about `tiles` tiles, in whole cache lines of the table.
int64_t TileColumns(const RowSum& sum, int64_t tiles) {
  const int64_t line = kCacheLineBytes / SizeOf(sum.dtype);
  return CeilDiv(CeilDiv(sum.terms.width, tiles), line) * line;
}

int64_t DirectThreads(const Workers& workers, const RowSum& sum) {
  const int64_t most =
      std::min(RowBytes(sum) / kFewestTileBytes, sum.count * RowBytes(sum) / kChunkBytes);
  return std::clamp<int64_t>(most, 1, workers.threads());
}

bool PrefersDirect(const Workers& workers, const RowSum& sum) {
  const Terms& terms = sum.terms;
  if (terms.sources.data || terms.scales || terms.positions || terms.dtype != sum.dtype ||
      sum.merge_first) {
    return false;
  }
  if (IsHalf(sum.dtype) && (sum.bound > kMostStagedRowsPerId * sum.count ||
                            sum.bound * RowBytes(sum) > 4 * kChunkBytes + 16 * sum.count)) {
    return false;
  }
  const int64_t sorted = kSortedCost + SortedIds::PassesFor(sum.bound) * kSortPassCost;
  const int64_t sorted_threads = std::clamp<int64_t>(
      sum.count * (sorted + RowBytes(sum)) / (4 * kChunkBytes), 1, workers.threads());
  return (kDirectCost + RowBytes(sum)) / DirectThreads(workers, sum) <=
         (sorted + RowBytes(sum)) / sorted_threads;
}

// Adds each term as it comes. Threads can share only the columns.
bool AddDirectly(const Workers& workers, const RowSum& sum) {
  const Kernels& kernels = ActiveKernels();
  const int64_t width = sum.terms.width, staged = IsHalf(sum.dtype) ? sum.bound * width : 0;
  const Scratch<float> staging(staged);
  char* const table = staged ? reinterpret_cast<char*>(staging.get()) : sum.table;
  if (staged) kernels.widen(sum.dtype, staging.get(), sum.table, staged);
  std::atomic<bool> all_valid = true;
  const int64_t tile = TileColumns(sum, DirectThreads(workers, sum));
  ParallelForEach(workers, CeilDiv(width, tile), [&](int64_t i) {
    const int64_t columns = std::min(tile, width - i * tile);
    if (!kernels.add_rows({table, sum.ids, sum.terms, sum.count, sum.bound, i * tile, columns})) {
      all_valid = false;
    }
  });
  if (staged) kernels.narrow(sum.dtype, sum.table, staging.get(), staged);
  return all_valid;
}

// Sorts, so that threads can share the rows. They share the columns of a row with many terms.
bool AddAfterSorting(const Workers& workers, const RowSum& sum) {
  struct Task {
    Keys keys;
    int64_t first_column, columns;
  };
  const SortedIds sorted(workers, sum.ids, sum.count, sum.bound);
  const int64_t width = sum.terms.width, wide_size = SizeOf(Widened(sum.dtype));
  const int64_t fair_share = CeilDiv(sorted.size() + 1, workers.threads());
  const int64_t grain = GrainFor(RowBytes(sum) + kSortedCost);
  const std::vector<int64_t> cuts = sorted.Cuts(std::max(grain, fair_share / 16));
  std::vector<Task> tasks;
  for (size_t i = 1; i < cuts.size(); ++i) {
    const Keys keys = sorted.Slice(cuts[i - 1], cuts[i]);
    const int64_t sharers = keys.count > 2 * grain ? CeilDiv(keys.count, fair_share) : 1;
    const int64_t tile = std::min(TileColumns(sum, sharers), kMostTileBytes / wide_size);
    for (int64_t first = 0; first < width; first += tile) {
      tasks.push_back({keys, first, std::min(tile, width - first)});
    }
  }
  ParallelForEach(workers, tasks.size(), [&](int64_t i) {
    alignas(kCacheLineBytes) char scratch[kMostTileBytes];
    ActiveKernels().add_sorted({sum.dtype, sum.table, sum.merge_first, tasks[i].keys, sum.terms,
                                tasks[i].first_column, tasks[i].columns, scratch});
  });
  return sorted.size() == sum.count;
}

}  // namespace

bool AddToRows(const Workers& workers, RowSum sum) {
  if (IsComplex(sum.dtype)) {
    sum.dtype = sum.terms.dtype = PartOf(sum.dtype);
    sum.terms.width *= 2;
  }
  return PrefersDirect(workers, sum) ? AddDirectly(workers, sum) : AddAfterSorting(workers, sum);
}

}  // namespace jax_aclnn
