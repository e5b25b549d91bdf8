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

// For each run, of which the first starts at the listed row `begin`: calls start(run), add(k, row)
// for each of its rows, and then finish(run). The rows' bytes [first_byte, first_byte + bytes) are
// fetched ahead.
template <typename Start, typename Add, typename Finish>
INLINE void ForRuns(const RunSums& job, int64_t begin, int64_t first_byte, int64_t bytes,
                    bool touches, const Start& start, const Add& add, const Finish& finish) {
  const int64_t row_bytes = job.row_bytes;
  const int64_t* const rows = job.rows;
  const char* const table = job.table;
  const RowPrefetcher prefetch(table, row_bytes, bytes, first_byte);
  const int64_t ahead =
      Min(kMostRunRowsAhead - 2 * kTouchedRows, kFewestRowsAhead + kBytesAhead / (bytes + 1));
  const bool fetches = !job.is_cached,
             are_apart = job.pooled_stride_bytes > 2 * row_bytes && !job.bits;
  const RowPrefetcher fetch_pooled(job.pooled, job.pooled_stride_bytes, bytes, first_byte);
  for (int64_t k = 0; fetches && k < ahead; ++k) prefetch(rows[begin + k]);
  for (int64_t run = 0, k = begin; run < job.runs; ++run) {
    start(run);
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
  const auto start = [&](int64_t run) INLINE_LAMBDA {
    if (__builtin_expect(!job.continues, true)) return;
    const Sum* const old = reinterpret_cast<Sum*>(job.pooled + run * job.pooled_stride_bytes);
    sums.ForEach([&](auto& sum, int64_t i, auto lanes)
                     INLINE_LAMBDA { sum = Load(lanes, old + first + i); });
  };
  const bool touches = kIsHalf<T> && ConvertsSlowly(size);
  ForRuns(job, 0, first * sizeof(T), size * sizeof(T), touches, start, add,
          [&](int64_t run) INLINE_LAMBDA {
            if (divisors)
              sums.ForEach([&](auto& sum, int64_t, auto) INLINE_LAMBDA { sum /= divisors[run]; });
            char* const pooled = job.pooled + run * job.pooled_stride_bytes;
            if constexpr (kIsHalf<T>) {
              if (job.widens) return store(reinterpret_cast<Sum*>(pooled));
            }
            store(reinterpret_cast<T*>(pooled));
          });
}

// Returns the size as a constant, if the strip's type fixes it.
template <typename Sums>
INLINE auto SizeOf(int64_t size) {
  if constexpr (std::is_integral_v<decltype(Sums::size)>) {
    return size;
  } else {
    return decltype(Sums::size){};
  }
}

// A strip counts bytes of codes. The biases are summed apart, which saves an addition for each
// value. `job.pooled` points at the strip's first value.
template <int kBits, typename Sums>
[[gnu::noinline]] void SumCodes(const RunSums job, int64_t begin, int64_t first,
                                int64_t strip_bytes) {
  const auto size = SizeOf<Sums>(strip_bytes);
  using Format = Quantized<kBits>;
  const int64_t code_bytes = job.row_bytes - Format::kFactorBytes;
  const float* const weights = reinterpret_cast<const float*>(job.weights);
  const float* const divisors = reinterpret_cast<const float*>(job.divisors);
  Sums low{size}, high{size};  // Codes of 8 bits use only `low`.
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
    float* const pooled = reinterpret_cast<float*>(job.pooled + run * job.pooled_stride_bytes);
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
  ForRuns(
      job, begin, first, first + size == code_bytes ? size + Format::kFactorBytes : size,
      ConvertsSlowly(size), [](int64_t) {}, add, finish);
}

// The sum of the codes and that of the biases both grow with a run's length, and then cancel. So a
// run of more than kLongRun rows is summed in short pieces, which are added up in float64.
constexpr int64_t kLongRun = 256, kPieceRows = 8, kPiecesAtOnce = 32;

// One strip of a quantized table's columns, with the instance of SumCodes that fits it.
struct CodeStrip {
  static constexpr int64_t kMostValues = 16 * kLanes<float>;

  void Sum(const RunSums& job, int64_t begin) const { kernel(job, begin, first, bytes); }

  void (*kernel)(RunSums, int64_t, int64_t, int64_t);
  int64_t first, bytes;
};

INLINE void AddWidened(double* totals, const float* values, int64_t count) {
  constexpr Constant<kLanes<double>> lanes;
  using Doubles = Vector<double, kLanes<double>>;
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const Doubles widened = __builtin_convertvector(Load(lanes, values + i), Doubles);
    Store(totals + i, Load(lanes, totals + i) + widened);
  }
  for (; i < count; ++i) totals[i] += values[i];
}

// Sums the job's first run, which starts at the listed row `begin`.
void SumLongRun(const RunSums& job, int64_t begin, const CodeStrip& strip) {
  const int64_t values = strip.bytes * 8 / job.bits, end = job.ends[0];
  double totals[CodeStrip::kMostValues] = {};
  float sums[kPiecesAtOnce * CodeStrip::kMostValues];
  int64_t ends[kPiecesAtOnce];
  RunSums pieces = job;
  pieces.ends = ends;
  pieces.divisors = nullptr;
  pieces.pooled = reinterpret_cast<char*>(sums);
  pieces.pooled_stride_bytes = values * sizeof(float);
  for (; begin < end; begin += kPiecesAtOnce * kPieceRows) {
    pieces.runs = Min(kPiecesAtOnce, (end - begin + kPieceRows - 1) / kPieceRows);
    for (int64_t p = 0; p < pieces.runs; ++p) ends[p] = Min(begin + (p + 1) * kPieceRows, end);
    strip.Sum(pieces, begin);
    for (int64_t p = 0; p < pieces.runs; ++p) AddWidened(totals, sums + p * values, values);
  }
  const double divisor = job.divisors ? *reinterpret_cast<const float*>(job.divisors) : 1;
  for (int64_t i = 0; i < values; ++i)
    reinterpret_cast<float*>(job.pooled)[i] = totals[i] / divisor;
}

// Sums each long run alone, and the short runs between them together.
void SumStripOfCodes(const RunSums& job, const CodeStrip& strip) {
  const auto start = [&](int64_t run) { return run ? job.ends[run - 1] : 0; };
  for (int64_t first = 0, end = 0; first < job.runs; first = end) {
    while (end < job.runs && job.ends[end] - start(end) <= kLongRun) ++end;
    RunSums part = job;
    part.ends += first;
    part.runs = end - first;
    part.pooled += first * job.pooled_stride_bytes + strip.first * 8 / job.bits * sizeof(float);
    if (job.divisors) part.divisors += first * sizeof(float);
    if (part.runs > 0) {
      strip.Sum(part, start(first));
    } else {
      SumLongRun(part, start(end++), strip);
    }
  }
}

template <int kBits>
void SumRunsOfCodes(const RunSums& job) {
  ForStrips<float, 2 * kBits>(
      job.row_bytes - Quantized<kBits>::kFactorBytes, [&](int64_t first, auto sums) {
        static_assert(sizeof(sums.vectors) * 8 / kBits <= CodeStrip::kMostValues * sizeof(float));
        SumStripOfCodes(job, {SumCodes<kBits, decltype(sums)>, first, sums.size});
      });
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
