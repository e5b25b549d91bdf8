// The one sum of bags, of features and of edges. Each run's sum stays in registers.
#include "cpu/kernels/caches.h"
#include "cpu/kernels/quantized.h"

namespace jax_aclnn {
namespace {

// How far to fetch ahead. With more bytes in flight than this, rows of 1 KiB were half as fast.
constexpr int64_t kBytesAhead = 8 << 10, kFewestRowsAhead = 4, kRunsAhead = 16;
constexpr int64_t kTouchedRows = 4;

// Rows that must be converted take so many instructions that few of their page walks overlap, so
// those of the next few rows are started together. With AVX-512 that pays only for long rows.
constexpr bool ConvertsSlowly(int64_t values) { return kVectorBytes < 64 || values >= 256; }

// For each run: calls add(k, row) for each of its rows, and then finish(run). The rows' bytes
// [first_byte, first_byte + bytes) are fetched ahead.
template <typename Add, typename Finish>
INLINE void ForRuns(const RunSums& job, int64_t first_byte, int64_t bytes, bool touches,
                    const Add& add, const Finish& finish) {
  const int64_t row_bytes = job.row_bytes;
  const int64_t* const rows = job.rows;
  const char* const table = job.table;
  const RowPrefetcher prefetch(table, row_bytes, bytes, first_byte);
  const int64_t ahead =
      Min(kMostRunRowsAhead - 2 * kTouchedRows, kFewestRowsAhead + kBytesAhead / (bytes + 1));
  const bool fetches = !job.is_cached,
             are_apart = job.pooled_stride_bytes > 2 * row_bytes && !job.bits;
  const RowPrefetcher fetch_pooled(job.pooled, job.pooled_stride_bytes, bytes, first_byte);
  for (int64_t k = 0; fetches && k < ahead; ++k) prefetch(rows[k]);
  for (int64_t run = 0, k = 0; run < job.runs; ++run) {
    for (const int64_t end = job.ends[run]; k < end; ++k) {
      if (touches && fetches && k % kTouchedRows == 0) {
        for (int64_t i = kTouchedRows; i < 2 * kTouchedRows; ++i)
          Prefetch(AddressOfRow(table + first_byte, rows[k + ahead + i], row_bytes));
      }
      if (fetches) prefetch(rows[k + ahead]);
      add(k, Opaque(table + rows[k] * row_bytes));
    }
    // The hardware does not follow pooled rows that lie apart.
    if (are_apart) fetch_pooled(run + kRunsAhead);
    finish(run);
  }
}

template <typename T, typename Sums>
[[gnu::noinline]] void SumFloats(const RunSums job, int64_t first, decltype(Sums::size) size) {
  using Sum = Wide<T>;
  const Sum* const weights = reinterpret_cast<const Sum*>(job.weights);
  const Sum* const divisors = reinterpret_cast<const Sum*>(job.divisors);
  Sums sums{size};
  const auto add = [&](int64_t k, const char* row) INLINE_LAMBDA {
    const T* const cells = Opaque(reinterpret_cast<const T*>(row) + first);
    if (weights) {
      const Sum weight = weights[k];
      sums.ForEach([&](auto& sum, int64_t i, auto lanes)
                       INLINE_LAMBDA { sum += weight * Load(lanes, cells + i); });
    } else {
      sums.ForEach([&](auto& sum, int64_t i, auto lanes)
                       INLINE_LAMBDA { sum += Load(lanes, cells + i); });
    }
  };
  const auto store = [&](auto* pooled) INLINE_LAMBDA {
    sums.ForEach([&](auto& sum, int64_t i, auto lanes) INLINE_LAMBDA {
      Store(pooled + first + i, sum);
      sum = Splat(lanes, Sum{});
    });
  };
  const bool touches = kIsHalf<T> && ConvertsSlowly(size);
  ForRuns(job, first * sizeof(T), size * sizeof(T), touches, add, [&](int64_t run) INLINE_LAMBDA {
    if (divisors)
      sums.ForEach([&](auto& sum, int64_t, auto) INLINE_LAMBDA { sum /= divisors[run]; });
    char* const pooled = job.pooled + run * job.pooled_stride_bytes;
    if constexpr (kIsHalf<T>) {
      if (job.widens) return store(reinterpret_cast<Sum*>(pooled));
    }
    store(reinterpret_cast<T*>(pooled));
  });
}

// A strip counts bytes of codes. The biases are summed apart, which saves an addition for each
// value.
template <int kBits, typename Sums>
[[gnu::noinline]] void SumCodes(const RunSums job, int64_t first, decltype(Sums::size) size) {
  using Format = Quantized<kBits>;
  const int64_t code_bytes = job.row_bytes - Format::kFactorBytes;
  const float* const weights = reinterpret_cast<const float*>(job.weights);
  const float* const divisors = reinterpret_cast<const float*>(job.divisors);
  Sums low{size}, high{size};  // At 8 bits there are only the first.
  float biases = 0;
  const auto add = [&](int64_t k, const char* row) INLINE_LAMBDA {
    const uint8_t* const bytes = reinterpret_cast<const uint8_t*>(row);
    const auto factors = Format::FactorsAt(bytes + code_bytes);
    const float scale = weights ? factors.scale * weights[k] : factors.scale;
    biases += weights ? factors.bias * weights[k] : factors.bias;
    const uint8_t* const codes = Opaque(bytes + first);
    low.ForEach([&](auto& sum, int64_t i, auto lanes) INLINE_LAMBDA {
      const auto both = LoadBytes(lanes, codes + i);
      sum += scale * ToFloats(lanes, kBits == 8 ? both : both & 15);
      if constexpr (kBits == 4)
        high.vectors[&sum - low.vectors] += scale * ToFloats(lanes, both >> 4);
    });
  };
  const auto finish = [&](int64_t run) INLINE_LAMBDA {
    float* const pooled = reinterpret_cast<float*>(job.pooled + run * job.pooled_stride_bytes) +
                          first * Format::kPerByte;
    const auto value = [&](auto sum) INLINE_LAMBDA {
      return divisors ? (sum + biases) / divisors[run] : sum + biases;
    };
    low.ForEach([&](auto& sum, int64_t i, auto lanes) INLINE_LAMBDA {
      auto& upper = high.vectors[&sum - low.vectors];
      if constexpr (kBits == 8) {
        Store(pooled + i, value(sum));
      } else {
        StoreInterleaved(lanes, pooled + 2 * i, value(sum), value(upper));
      }
      sum = upper = Splat(lanes, 0.0f);
    });
    biases = 0;
  };
  // The last strip fetches the factors too.
  ForRuns(job, first, first + size == code_bytes ? size + Format::kFactorBytes : size,
          ConvertsSlowly(size), add, finish);
}

template <int kBits>
void SumRunsOfCodes(const RunSums& job) {
  ForStrips<float, 2 * kBits>(
      job.row_bytes - Quantized<kBits>::kFactorBytes,
      [&](int64_t first, auto sums) { SumCodes<kBits, decltype(sums)>(job, first, sums.size); });
}

void SumRuns(const RunSums& job) {
  if (job.bits) return job.bits == 8 ? SumRunsOfCodes<8>(job) : SumRunsOfCodes<4>(job);
  WithFloat(job.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    ForStrips<Wide<T>>(job.row_bytes / sizeof(T), [&](int64_t first, auto sums) {
      SumFloats<T, decltype(sums)>(job, first, sums.size);
    });
  });
}

}  // namespace

void KERNEL_LEVEL::ListRunSums(Kernels& kernels) { kernels.sum_runs = SumRuns; }

}  // namespace jax_aclnn
