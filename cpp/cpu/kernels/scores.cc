// The products of rows and queries for top_k. A score stays in a register unless it beats its
// query's threshold, and few do.
#include "cpu/kernels/caches.h"
#include "cpu/kernels/quantized.h"

namespace jax_aclnn {
namespace {

constexpr int kScoreLanes = kLanes<float>;
constexpr Constant<kScoreLanes> kAllScores;
constexpr int64_t kScoredBytesAhead = 6 << 10;
using Scores = Vector<float>;

INLINE Scores MultiplyAdd(Scores a, Scores b, Scores sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__) && defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// A bit for each lane in which the score is above the threshold, or either is NaN.
INLINE uint32_t Passing(Scores scores, Scores thresholds) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(scores, thresholds, _CMP_NLE_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(scores, thresholds, _CMP_NLE_UQ));
#elif defined(__SSE2__)
  return _mm_movemask_ps(_mm_cmpnle_ps(scores, thresholds));
#else
  return SumOfLanes<int32_t, 4>(~(scores <= thresholds) & Vector<int32_t, 4>{1, 2, 4, 8});
#endif
}

INLINE void FetchLater(const void* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLineBytes)
    Prefetch(reinterpret_cast<uintptr_t>(from) + kScoredBytesAhead + i);
}

// A block of kScoredRows rows, of which the first `count` are the table's.
struct ScoredBlock {
  const void* rows;
  const float* bias;
  int64_t stride, first, count;
  bool is_in_place;  // In the table, so nothing has fetched the rows that follow.
};

// For many queries. Each lane is a query, and each value of a row is spread over the lanes.
template <int kRows, int kVectors>
[[gnu::noinline]] void ScoreTiles(const RowScores& job, const ScoredBlock block, int64_t query) {
  const int64_t width = job.width;
  const float* queries[kVectors];
  for (int64_t v = 0, q = query; v < kVectors; ++v, q += kScoreLanes)
    queries[v] = job.queries + q / kQueryPanel * kQueryPanel * width + q % kQueryPanel;
  for (int64_t first = 0; first < block.count; first += kRows) {
    const float* const rows = static_cast<const float*>(block.rows) + first * block.stride;
    if (query == 0 && block.is_in_place) FetchLater(rows, kRows * width * sizeof(float));
    Scores sums[kRows * kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = Scores{};
    for (int64_t d = 0; d < width; ++d) {
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Scores value = Splat(kAllScores, rows[r * block.stride + d]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          Scores& sum = sums[r * kVectors + v];
          sum = MultiplyAdd(value, Read<Scores>(queries[v] + d * kQueryPanel), sum);
        }
      }
    }
    Scores scores[kRows * kVectors];
    uint32_t masks[kRows * kVectors], any = 0;
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      scores[i] = sums[i] + block.bias[first + i / kVectors];
      masks[i] =
          Passing(scores[i], Read<Scores>(job.thresholds + query + i % kVectors * kScoreLanes));
      any |= uint32_t{masks[i] != 0} << i;
    }
    for (; any; any &= any - 1) {
      const int i = __builtin_ctz(any);
      for (uint32_t mask = masks[i]; mask; mask &= mask - 1) {
        const int64_t lane = __builtin_ctz(mask), row = first + i / kVectors;
        const int64_t own = query + i % kVectors * kScoreLanes + lane;
        if (row < block.count && own < job.query_count)
          job.offer(job.lists, own, block.first + row, scores[i][lane]);
      }
    }
  }
}

// The sums of neighbouring lanes: those of `a`, and then those of `b`.
INLINE Scores SumsOfPairs(Scores a, Scores b) {
  return [&]<int... k>(std::integer_sequence<int, k...>) INLINE_LAMBDA {
    return __builtin_shufflevector(a, b, (2 * k)...) +
           __builtin_shufflevector(a, b, (2 * k + 1)...);
  }(std::make_integer_sequence<int, kScoreLanes>());
}

// For a few queries. Each lane is a column, until the last step makes it a row. With kCodes the
// rows are of 8 bits, and their scales and biases are applied to the sums.
template <bool kCodes>
[[gnu::noinline]] void ScoreDots(const RowScores& job, const ScoredBlock block) {
  const int64_t row_bytes = kCodes ? job.row_bytes : block.stride * sizeof(float);
  const int64_t width = kCodes ? job.width : block.stride;
  // Each query fetches its share of later rows, so that memory is busy all the while.
  const int64_t share = (kScoreLanes * row_bytes + job.query_count - 1) / job.query_count;
  for (int64_t first = 0; first < block.count; first += kScoreLanes) {
    const uint8_t* const rows = static_cast<const uint8_t*>(block.rows) + first * row_bytes;
    for (int64_t q = 0; q < job.query_count; ++q) {
      if (block.is_in_place) FetchLater(rows + q * share, share);
      const float* const query = job.queries + q * PaddedWidth(job.width);
      Scores sums[kScoreLanes], total = {};
#pragma GCC unroll 16
      for (int r = 0; r < kScoreLanes; ++r) sums[r] = Scores{};
      for (int64_t d = 0; d < width; d += kScoreLanes) {
        const Scores values = Read<Scores>(query + d);
        const uint8_t* row = rows + d * (kCodes ? 1 : sizeof(float));
        total += values;
#pragma GCC unroll 16
        for (int r = 0; r < kScoreLanes; ++r, row = Opaque(row + row_bytes)) {
          const Scores cells =
              kCodes ? ToFloats(kAllScores, LoadBytes(kAllScores, row)) : Read<Scores>(row);
          sums[r] = MultiplyAdd(cells, values, sums[r]);
        }
      }
      if constexpr (kCodes) {
        const uint8_t* tail = rows + width;
#pragma GCC unroll 16
        for (int r = 0; r < kScoreLanes; ++r, tail = Opaque(tail + row_bytes)) {
          const auto factors = Quantized<8>::FactorsAt(tail);
          sums[r] = MultiplyAdd(total, Splat(kAllScores, factors.bias), sums[r] * factors.scale);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kScoreLanes - 1; ++i) {
        // A queue, in which each pair's sums join the end. The last entry holds every row's score.
        sums[i] = SumsOfPairs(sums[2 * i % kScoreLanes], sums[(2 * i + 1) % kScoreLanes]);
      }
      const Scores scores = sums[kScoreLanes - 2] + Read<Scores>(block.bias + first);
      for (uint32_t mask = Passing(scores, Splat(kAllScores, job.thresholds[q])); mask;
           mask &= mask - 1) {
        const int lane = __builtin_ctz(mask);
        if (first + lane < block.count)
          job.offer(job.lists, q, block.first + first + lane, scores[lane]);
      }
    }
  }
}

template <int kBits>
INLINE void DecodeRow(float* to, const char* row, int64_t code_bytes) {
  const uint8_t* const codes = reinterpret_cast<const uint8_t*>(row);
  const auto factors = Quantized<kBits>::FactorsAt(codes + code_bytes);
  ForLanes<float>(code_bytes, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    const auto value = [&](auto code) INLINE_LAMBDA {
      return ToFloats(lanes, code) * factors.scale + factors.bias;
    };
    const auto both = LoadBytes(lanes, codes + i);
    if constexpr (kBits == 8) {
      Store(to + i, value(both));
    } else {
      StoreInterleaved(lanes, to + 2 * i, value(both & 15), value(both >> 4));
    }
  });
}

// Writes rows of the table to the scratch space, as float32.
[[gnu::noinline]] void DecodeRows(const RowScores job, const char* row, int64_t count) {
  const auto each = [&](const auto& decode) INLINE_LAMBDA {
    for (int64_t r = 0; r < count; ++r, row += job.row_bytes) {
      FetchLater(row, job.row_bytes);
      decode(job.scratch + r * PaddedWidth(job.width));
    }
  };
  if (job.bits == 8) {
    return WithWidths<8, 16, 32, 64>(job.width, [&](auto width) INLINE_LAMBDA {
      each([&](float* to) INLINE_LAMBDA { DecodeRow<8>(to, row, width); });
    });
  }
  if (job.bits == 4) return each([&](float* to) { DecodeRow<4>(to, row, job.width / 2); });
  WithFloat(job.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    each([&](float* to) {
      if constexpr (sizeof(T) <= sizeof(float)) {
        Convert(to, reinterpret_cast<const T*>(row), job.width);
      } else {
        for (int64_t i = 0; i < job.width; ++i) KeepScalar(), to[i] = Read<T>(row + i * sizeof(T));
      }
    });
  });
}

void ScoreRows(const RowScores& job) {
  const bool is_readable =
      job.dtype == Dtype::kFloat32 && (job.in_panels || job.width % kScoreLanes == 0);
  const bool reads_codes = job.reads_codes && job.width % kScoreLanes == 0;
  float bias[kScoredRows] = {};
  for (int64_t first = job.begin; first < job.end; first += kScoredRows) {
    const int64_t count = Min(kScoredRows, job.end - first);
    const char* const rows = job.table + first * job.row_bytes;
    ScoredBlock block = {rows, bias, job.width, first, count, true};
    if (reads_codes && count < kScoredRows) {
      block.rows = __builtin_memcpy(job.scratch, rows, count * job.row_bytes);
    } else if (!reads_codes && (!is_readable || count < kScoredRows)) {
      DecodeRows(job, rows, count);
      block = {job.scratch, bias, PaddedWidth(job.width), first, count, false};
    }
    if (job.bias) __builtin_memcpy(bias, job.bias + (first - job.begin), count * sizeof(float));
    if (!job.in_panels) reads_codes ? ScoreDots<true>(job, block) : ScoreDots<false>(job, block);
    for (int64_t query = 0; job.in_panels && query < job.query_count;) {
      const auto tiles = [&](auto tile_rows, auto vectors) INLINE_LAMBDA {
        for (; job.query_count - query > (vectors - 1) * kScoreLanes;
             query += vectors * kScoreLanes)
          ScoreTiles<tile_rows, vectors>(job, block, query);
      };
      // The sums take three quarters of the registers, where the rows' addresses allow it.
      if constexpr (kVectorBytes == 64) tiles(Constant<6>{}, Constant<4>{});
      tiles(Constant<6>{}, Constant<2>{});
      tiles(Constant<8>{}, Constant<1>{});
    }
  }
}

}  // namespace

void KERNEL_LEVEL::ListScores(Kernels& kernels) {
  kernels.score_rows = ScoreRows;
  kernels.score_lanes = kScoreLanes;
}

}  // namespace jax_aclnn
