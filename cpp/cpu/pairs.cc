#include "cpu/pairs.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/simd.h"
#include "host/memory.h"

namespace jax_aclnn {
namespace {

// What a pair costs apart from its row, in bytes moved.
constexpr int64_t kPairCost = 8;
// A thread's own copy of a table pays once it has this many pairs for each row.
constexpr int64_t kFewestPairsPerOwnRow = 4;
// The processor overlaps the visits of many short rows by itself, up to a table of this size.
constexpr int64_t kMostUnfetchedBytes = 4 * kCachedTableBytes;
// In a larger table than this, one thread mostly waits for memory.
constexpr int64_t kMostUnsharedBytes = 8 * kCachedTableBytes;
// How many ids are sampled for each thread, to divide the rows fairly.
constexpr int64_t kSamplesPerOwner = 64;

constexpr auto kCounting = [] {
  std::array<int32_t, kListedPairs> numbers;
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}();

int64_t TableRowBytes(const RowPairs& job) { return job.stride * SizeOf(Widened(job.dtype)); }

// The ids as int32, in `room` if they are wider. Those that do not fit become -1.
const int32_t* Narrowed(Ids ids, int64_t count, int32_t* room) {
  if (!ids.wide) return static_cast<const int32_t*>(ids.data);
  const auto* const wide = static_cast<const uint64_t*>(ids.data);
  for (int64_t i = 0; i < count; ++i) room[i] = wide[i] | -(uint32_t(wide[i] >> 32) != 0);
  return room;
}

// Whether the sources are in range and count up, as those of a segment reduction do.
bool AreConsecutive(const int32_t* sources, int64_t count, int64_t bound) {
  const int64_t first = sources[0];
  if (first < 0 || first + count > bound || sources[count - 1] != first + count - 1) return false;
  int32_t differences = 0;
  for (int32_t i = 0; i < count; ++i) differences |= sources[i] ^ (sources[0] + i);
  return differences == 0;
}

// Runs the kernel on the pairs [begin, end) that name the rows [first_row, end_row), and returns
// how many those are.
int64_t ReduceOwnPairs(const RowPairs& whole, const PairIds& pairs, int64_t begin, int64_t end,
                       int64_t first_row, int64_t end_row) {
  const Kernels& kernels = ActiveKernels();
  int32_t ids[kListedPairs], sources[kListedPairs], positions[kListedPairs];
  int32_t narrowed[2][kListedPairs], quotients[2 * kListedPairs];
  // A source that outlasts a block counts as one of a block's length.
  const int64_t repeat = std::min(pairs.repeat, kListedPairs);
  for (int64_t i = 0, q = 0; repeat > 1 && i < repeat + std::min(end - begin, kListedPairs); ++q) {
    for (int64_t stop = std::min(i + repeat, 2 * kListedPairs); i < stop; ++i) quotients[i] = q;
  }
  const int64_t real_bytes = SizeOf(Widened(whole.dtype)), rows = end_row - first_row;
  const Scratch<> scratch(whole.dots && whole.row_keys ? 2 * whole.columns * real_bytes : 0);
  const auto are_within = [&](const int32_t* some, int64_t count, int64_t first, int64_t size) {
    return kernels.count_ids_within(some, count, first, size) == count;
  };
  int64_t total = 0;
  for (bool kept_all = true; begin < end; begin += kListedPairs) {
    const int64_t count = std::min(kListedPairs, end - begin);
    RowPairs job = whole;
    job.ids = Narrowed(pairs.ids + begin, count, narrowed[0]);
    job.sources = job.positions = kCounting.data(), job.count = count;
    if (!kept_all || !are_within(job.ids, count, first_row, rows)) {
      job.count = kernels.list_ids_within(job.ids, count, first_row, rows, ids, positions);
      job.ids = ids;
      if (job.count < count) job.sources = job.positions = positions;
    }
    kept_all = job.count == count;
    if (job.count == 0) continue;

    int64_t first_source = begin / pairs.repeat;
    const int32_t* from = nullptr;  // If the sources do not follow the positions.
    bool all_count = true;
    if (pairs.sources.data) {
      from = Narrowed(pairs.sources + begin, count, narrowed[1]), first_source = 0;
      if (AreConsecutive(from, count, pairs.source_bound)) first_source = *from, from = nullptr;
      all_count = !from || are_within(from, count, 0, pairs.source_bound);
    } else if (repeat > 1) {
      from = quotients + std::max<int64_t>(begin % pairs.repeat - (pairs.repeat - repeat), 0);
    }
    if (!all_count) {
      for (int64_t i = 0, listed = std::exchange(job.count, 0); i < listed; ++i) {
        const int32_t position = job.positions[i], source = from[position];
        ids[job.count] = job.ids[i], positions[job.count] = position, sources[job.count] = source;
        job.count += InRange(source, pairs.source_bound);
      }
      job.ids = ids, job.sources = sources, job.positions = positions;
    } else if (from) {
      for (int64_t i = 0; !kept_all && i < job.count; ++i) sources[i] = from[positions[i]];
      job.sources = kept_all ? from : sources;
    }
    job.is_plain = kept_all && !from && job.heads == 1;
    // The hardware follows rows that are read in order, but not long ones that are passed over
    // or that come from memory.
    const int64_t row_bytes = job.stride * SizeOf(job.dtype);
    const bool are_far = !kept_all || pairs.count * row_bytes > 2 * kMostUnsharedBytes;
    if (!from) job.fetches_rows = are_far && row_bytes >= kCacheLineBytes;

    const int64_t own = (job.scales_rows ? first_source : begin) * job.heads * real_bytes;
    job.rows += first_source * row_bytes;
    if (job.row_keys) job.row_keys += first_source * row_bytes;
    if (job.scales) job.scales += own;
    if (job.key_scales) job.key_scales += own;
    if (job.dots) job.dots += own;
    job.scratch = scratch.get();
    kernels.reduce_pairs(job);
    total += job.count;
  }
  return total;
}

// Maxima and minima are associative, so each thread takes a slice of the pairs into a table of its
// own. The first slice's is the result.
int64_t ExtremeBySlices(const Workers& workers, const RowPairs& job, const PairIds& pairs,
                        int64_t slices) {
  const int64_t row_bytes = TableRowBytes(job), bytes = pairs.bound * row_bytes;
  const int64_t step = CeilDiv(bytes + pairs.bound, kCacheLineBytes) * kCacheLineBytes;
  const Scratch<> copies((slices - 1) * step);
  for (int64_t i = 0; i < slices - 1; ++i) std::memcpy(&copies[i * step], job.table, bytes);
  const auto is_named = [&](int64_t i) {
    return reinterpret_cast<bool*>(&copies[i * step + bytes]);
  };
  std::atomic<int64_t> total = 0;
  ParallelForEach(workers, slices, [&](int64_t slice) {
    RowPairs own = job;
    if (slice > 0) own.table = &copies[(slice - 1) * step];
    if (slice > 0 && job.is_named) std::fill_n(own.is_named = is_named(slice - 1), pairs.bound, 0);
    total += ReduceOwnPairs(own, pairs, pairs.count * slice / slices,
                            pairs.count * (slice + 1) / slices, 0, pairs.bound);
  });
  // Each block of a table is merged as one long row.
  ParallelFor(workers, pairs.bound, GrainFor(slices * row_bytes), [&](int64_t row, int64_t end) {
    for (int64_t i = 0; i < slices - 1; ++i) {
      const int64_t cells = (end - row) * job.stride;
      const int32_t* const zero = kCounting.data();
      ActiveKernels().reduce_pairs({.dtype = Widened(job.dtype),
                                    .reduction = job.reduction,
                                    .table = job.table + row * row_bytes,
                                    .rows = &copies[i * step + row * row_bytes],
                                    .stride = cells,
                                    .columns = cells,
                                    .ids = zero,
                                    .sources = zero,
                                    .positions = zero,
                                    .count = 1});
      if (!job.is_named) continue;
      std::transform(job.is_named + row, job.is_named + end, is_named(i) + row, job.is_named + row,
                     std::bit_or());
    }
  });
  return total;
}

// Each thread looks at all the ids, and keeps those of its own rows. That pays for slow pairs.
int64_t ReduceByOwners(const Workers& workers, const RowPairs& job, const PairIds& pairs,
                       int64_t owners, bool is_slow) {
  std::vector<int64_t> sample;
  for (int64_t i = 0, all = owners * kSamplesPerOwner; owners > 1 && i < all; ++i) {
    const int64_t id = pairs.ids[(pairs.count / all * i + i % 61) % pairs.count];
    if (InRange(id, pairs.bound)) sample.push_back(id);
  }
  // Ids that are in order are dealt a block at a time, which costs next to nothing.
  if (sample.empty() || !(is_slow || std::is_sorted(sample.begin(), sample.end())))
    return ReduceOwnPairs(job, pairs, 0, pairs.count, 0, pairs.bound);
  std::sort(sample.begin(), sample.end());
  const auto first_row = [&](int64_t i) {
    return i == 0 ? 0 : i == owners ? pairs.bound : sample[sample.size() * i / owners];
  };
  std::atomic<int64_t> total = 0;
  ParallelForEach(workers, owners, [&](int64_t i) {
    total += ReduceOwnPairs(job, pairs, 0, pairs.count, first_row(i), first_row(i + 1));
  });
  return total;
}

}  // namespace

bool ReducePairs(const Workers& workers, RowPairs job, const PairIds& pairs) {
  const int64_t row_bytes = TableRowBytes(job);
  const int64_t table_bytes = pairs.bound * row_bytes;
  const int64_t source_bytes = pairs.sources.data ? pairs.source_bound * row_bytes : 0;
  const int64_t unfetched = row_bytes < kCacheLineBytes ? kMostUnfetchedBytes : kCachedTableBytes;
  job.fetches_table = table_bytes > unfetched, job.fetches_rows = source_bytes > unfetched;
  const bool misses = table_bytes + std::min(source_bytes, table_bytes) > kMostUnsharedBytes;
  const int64_t cost =
      kPairCost + job.heads * job.columns * SizeOf(job.dtype) + misses * kCacheLineBytes;
  std::atomic<int64_t> total = 0;
  const int64_t slice = std::max(kFewestPairsPerOwnRow * pairs.bound, GrainFor(cost));
  const int64_t slices = std::min(pairs.count / slice, workers.threads());
  if (job.dots) {
    ParallelFor(workers, pairs.count, GrainFor(cost), [&](int64_t begin, int64_t end) {
      total += ReduceOwnPairs(job, pairs, begin, end, 0, pairs.bound);
    });
  } else if (job.reduction != Reduction::kSum && !job.ties && !job.fetches_table && slices > 1) {
    total = ExtremeBySlices(workers, job, pairs, slices);
  } else {
    // Rows that are read once and in order come no faster to several threads.
    const bool rereads =
        pairs.repeat > 1 || (pairs.sources.data && pairs.source_bound < pairs.count);
    total = ReduceByOwners(workers, job, pairs,
                           std::min(workers.threads(), pairs.count / GrainFor(cost)),
                           misses || row_bytes >= (rereads ? 2 : 4) * kCacheLineBytes);
  }
  return total == pairs.count;
}

}  // namespace jax_aclnn
