// Kernels on listed pairs of rows: the direct sums, maxima and dots of ids, bags and edges.
#include "cpu/kernels/caches.h"
#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

// Rows with fewer columns than this have loops of their own only if they have one head.
constexpr int kFewestHeadColumns = 8;

// Like ForLanes, but takes two floats at a time as well. No two parts overlap, because a load that
// spans two recent stores would wait for both to reach the cache.
template <typename T, typename Body>
INLINE void ForParts(int64_t columns, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    int64_t i = 0;
    for (; i + kLanes<T> <= columns; i += kLanes<T>) body(i, Constant<kLanes<T>>{});
    if (i == columns) return;
    if constexpr (kLanes<T> > 8) {
      if (columns & 8) body(columns & -16, Constant<8>{});
    }
    if constexpr (kLanes<T> > 4) {
      if (columns & 4) body(columns & -8, Constant<4>{});
    }
    if (columns & 2) body(columns & -4, Constant<2>{});
    if (columns & 1) body(columns - 1, Constant<1>{});
  } else {
    ForLanes<Wide<T>>(columns, body);
  }
}

// For choices, on which GCC would branch if they were among scalars, and be wrong half the time.
template <typename T, int kCount>
INLINE auto LoadVector(Constant<kCount> lanes, const T* from) {
  if constexpr (kCount == 1) {
    return Vector<Wide<T>, 16 / sizeof(Wide<T>)>{Load(from)};
  } else {
    return Load(lanes, from);
  }
}

template <typename T, int kCount, typename Values>
INLINE void StoreVector(Constant<kCount>, T* to, Values values) {
  kCount == 1 ? Store(to, values[0]) : Store(to, values);
}

// One head of one pair. The first three are offsets, of which `own` is for what each head has.
struct Pair {
  int64_t cell, row, own, id;
};

// With kUnrolls, plain pairs have loops of their own.
template <typename T, bool kUnrolls = false, typename Columns, typename Body>
INLINE void ForPairs(const RowPairs& job, const Columns columns, const Body& body) {
  constexpr bool kIsNarrow = !std::is_integral_v<Columns> && Columns{} < kFewestHeadColumns;
  const int64_t heads = kIsNarrow ? 1 : job.heads, width = heads * columns;
  const int64_t stride = std::is_integral_v<Columns> ? job.stride : width;
  const RowPrefetcher fetch_cells(job.table, stride * sizeof(Wide<T>), width * sizeof(Wide<T>));
  const RowPrefetcher fetch_row(job.rows, stride * sizeof(T), width * sizeof(T));
  const RowPrefetcher fetch_keys(job.row_keys, stride * sizeof(T), width * sizeof(T));
  const int32_t* const owns = job.scales_rows ? job.sources : job.positions;
  const auto fetch = [&](int64_t i) INLINE_LAMBDA {
    if (job.fetches_table) fetch_cells(job.ids[i]);
    if (job.fetches_rows) fetch_row(job.sources[i]);
    if (!kIsNarrow && job.fetches_rows && job.row_keys) fetch_keys(job.sources[i]);
  };
  const bool fetches = job.fetches_table || job.fetches_rows;
  const int64_t ahead = fetch_cells.distance(), fetched = fetches ? job.count - ahead : 0;
  for (int64_t i = 0; fetches && i < Min(ahead, job.count); ++i) fetch(i);
  const auto visit = [&](int64_t i) INLINE_LAMBDA {
    const int64_t id = job.ids[i], row = job.sources[i] * stride, own = owns[i] * heads;
    int64_t head = 0;
    do {
      body(Pair{id * stride + head * columns, row + head * columns, own + head, id});
    } while (++head < heads);
    KeepScalar();
  };
  int64_t i = 0;
  if constexpr (kIsNarrow) {  // The test for fetching would be much of the work.
    for (; i < fetched; ++i) fetch(i + ahead), visit(i);
  }
  if constexpr (kUnrolls && !std::is_integral_v<Columns> && Columns{} <= 8) {
    constexpr int64_t kStep = 4;
    for (; job.is_plain && !fetches && i + kStep <= job.count; i += kStep) {
#pragma GCC unroll 4
      for (int64_t k = i; k < i + kStep; ++k)
        body(Pair{job.ids[k] * int64_t{columns}, k * columns, k, job.ids[k]});
      KeepScalar();
    }
  }
  if constexpr (kUnrolls && !kIsNarrow) {  // The general loop has too much to keep in registers.
    for (; job.is_plain && i < job.count; ++i) {
      if (i < fetched && job.fetches_table) fetch_cells(job.ids[i + ahead]);
      if (i < fetched && job.fetches_rows) fetch_row(i + ahead);
      body(Pair{job.ids[i] * stride, i * stride, i, job.ids[i]});
    }
  }
  for (; i < job.count; ++i) {
    if (!kIsNarrow && i < fetched) fetch(i + ahead);
    visit(i);
  }
}

template <typename T>
INLINE T* As(const char* bytes) {
  return reinterpret_cast<T*>(const_cast<char*>(bytes));
}

template <typename T, bool kScales, typename Columns>
[[gnu::noinline]] void AddPairs(const RowPairs job, const Columns columns) {
  ForPairs<T, !kScales>(job, columns, [&](const Pair pair) INLINE_LAMBDA {
    Wide<T>* const cells = As<Wide<T>>(job.table) + pair.cell;
    const Wide<T> scale = kScales ? As<Wide<T>>(job.scales)[pair.own] : 1;
    ForParts<T>(columns, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      auto term = Load(lanes, As<T>(job.rows) + pair.row + i);
      if constexpr (kScales) term *= scale;
      Store(cells + i, Add<T>(Load(lanes, cells + i), term));
    });
  });
}

// For plain pairs with no scales or ties. It sets nothing in `is_named`, so it returns false if it
// should have. The processor's own maximum would be quicker, but it flushes subnormal values.
template <bool kIsMax, typename Columns>
[[gnu::noinline]] bool ExtremeOfPlainPairs(const RowPairs job, const Columns columns) {
  const float* const values = As<float>(job.rows);
  ForPairs<float, true>(job, columns, [&](const Pair pair) INLINE_LAMBDA {
    float* const best = As<float>(job.table) + pair.cell;
    ForParts<float>(columns, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      const auto value = LoadVector(lanes, values + pair.row + i),
                 holder = LoadVector(lanes, best + i);
      StoreVector(lanes, best + i, Beats<kIsMax>(value, holder) ? value : holder);
    });
  });
  uint32_t carries = 0;  // Adding one to an exponent of all ones carries into the top bit.
  for (int64_t i = 0, end = job.is_named ? job.count * columns : 0; i < end; ++i)
    carries |= (Read<uint32_t>(values + i) & 0x7f800000) + 0x800000;
  return carries >> 31 == 0;
}

template <typename T, bool kIsMax, typename Columns>
[[gnu::noinline]] void ExtremeOfPairs(const RowPairs job, const Columns columns) {
  using Real = Wide<T>;
  if constexpr (std::is_same_v<T, float> && !std::is_integral_v<Columns>) {
    if (job.is_plain && !job.scales && !job.ties && ExtremeOfPlainPairs<kIsMax>(job, columns))
      return;
  }
  ForPairs<T>(job, columns, [&](const Pair pair) INLINE_LAMBDA {
    Real* const best = As<Real>(job.table) + pair.cell;
    if (job.is_named) job.is_named[pair.id] = true;
    ForParts<T>(columns, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      auto value = LoadVector(lanes, As<T>(job.rows) + pair.row + i);
      if (job.scales) value *= As<Real>(job.scales)[pair.own];
      const auto holder = LoadVector(lanes, best + i);
      const auto wins = Beats<kIsMax>(value, holder);
      StoreVector(lanes, best + i, wins ? value : holder);
      if (__builtin_expect(!job.ties, true)) return;
      Real* const ties = As<Real>(job.ties) + pair.cell + i;
      const auto count = LoadVector(lanes, ties), one = decltype(value){} + 1;
      const auto is_tie = (value == holder) | (value != value);
      StoreVector(lanes, ties, wins ? one : is_tie ? count + one : count);
    });
  });
}

// Calls body(i, lanes, the pair's row times factor(i, lanes) where the keys tie, and else zero).
template <typename Real, typename Factor, typename Body>
INLINE void ForTies(const RowPairs& job, Pair pair, int64_t columns, const Factor& factor,
                    const Body& body) {
  const Real* const of_row = As<Real>(job.row_keys) + pair.row;
  const Real* const of_cell = As<Real>(job.table_keys) + pair.cell;
  const Real* const own = job.reversed ? of_cell : of_row;
  const Real* const best = job.reversed ? of_row : of_cell;
  const Real scale = job.key_scales ? As<Real>(job.key_scales)[pair.own] : 1;
  ForParts<Real>(columns, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    const auto key = scale * LoadVector(lanes, own + i);
    const auto value = LoadVector(lanes, As<Real>(job.rows) + pair.row + i) * factor(i, lanes);
    body(i, lanes,
         ((key == LoadVector(lanes, best + i)) | (key != key)) ? value : decltype(value){});
  });
}

template <typename Real, typename Columns>
[[gnu::noinline]] void AddTies(const RowPairs job, const Columns columns) {
  ForPairs<Real>(job, columns, [&](const Pair pair) INLINE_LAMBDA {
    Real* const cells = As<Real>(job.table) + pair.cell;
    const Real scale = job.scales ? As<Real>(job.scales)[pair.own] : 1;
    ForTies<Real>(
        job, pair, columns, [&](int64_t, auto) INLINE_LAMBDA { return scale; },
        [&](int64_t i, auto lanes, auto value)
            INLINE_LAMBDA { StoreVector(lanes, cells + i, LoadVector(lanes, cells + i) + value); });
  });
}

template <typename Real, typename Columns>
[[gnu::noinline]] void DotPairs(const RowPairs job, const Columns columns) {
  ForPairs<Real>(job, columns, [&](const Pair pair) INLINE_LAMBDA {
    As<Real>(job.dots)[pair.own] =
        Dot(As<Real>(job.rows) + pair.row, As<Real>(job.table) + pair.cell, columns);
  });
}

// The products wait in memory, so that every SIMD level adds them in one order.
template <typename Real>
void DotTies(const RowPairs job) {
  Real *const products = As<Real>(job.scratch), *const ones = products + job.columns;
  for (int64_t i = 0; i < job.columns; ++i) ones[i] = 1;
  ForPairs<Real>(job, job.columns, [&](const Pair pair) INLINE_LAMBDA {
    const Real* const cells = As<Real>(job.table) + pair.cell;
    ForTies<Real>(
        job, pair, job.columns,
        [&](int64_t i, auto lanes) INLINE_LAMBDA { return LoadVector(lanes, cells + i); },
        [&](int64_t i, auto lanes, auto value)
            INLINE_LAMBDA { StoreVector(lanes, products + i, value); });
    As<Real>(job.dots)[pair.own] = Dot(products, ones, job.columns);
  });
}

// Calls body(columns), with a constant if the rows are of floats and it is among `kWidths`. Other
// types have fewer constants, to keep the build short.
template <typename T, int... kWidths, typename Body>
INLINE void WithColumns(const RowPairs& job, const Body& body) {
  const bool is_tile = job.stride != job.heads * job.columns;
  if (is_tile || (job.heads > 1 && job.columns < kFewestHeadColumns)) return body(job.columns);
  if constexpr (std::is_same_v<T, float>) {
    WithWidths<kWidths...>(job.columns, body);
  } else if constexpr (std::is_same_v<T, double>) {
    WithWidths<1, 2, 3>(job.columns, body);
  } else {
    WithWidths<1>(job.columns, body);
  }
}

template <typename T>
void ReducePairsOf(const RowPairs& job) {
  if constexpr (std::is_floating_point_v<T>) {
    if (job.dots && job.row_keys) return DotTies<T>(job);
    if (job.dots)
      return WithColumns<T, 1, 2, 3, 4, 8, 16, 32>(job, [&](auto n) { DotPairs<T>(job, n); });
    if (job.row_keys) return WithColumns<T, 1, 2, 4, 8>(job, [&](auto n) { AddTies<T>(job, n); });
  }
  if constexpr (kIsFloat<T>) {
    if (job.reduction == Reduction::kMax)
      return WithColumns<T, 1, 2, 3, 4, 6, 8>(job,
                                              [&](auto n) { ExtremeOfPairs<T, true>(job, n); });
    if (job.reduction == Reduction::kMin)
      return WithColumns<T, 1, 2, 3, 4, 8>(job, [&](auto n) { ExtremeOfPairs<T, false>(job, n); });
  }
  WithColumns<T, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32>(job, [&](auto n) {
    job.scales ? AddPairs<T, kIsFloat<T>>(job, n) : AddPairs<T, false>(job, n);
  });
}

void ReducePairs(const RowPairs& job) {
  WithSummand(job.dtype, [&](auto tag) { ReducePairsOf<TYPE_OF(tag)>(job); });
}

template <typename Columns>
[[gnu::noinline]] void SumEvenBagsOf(const EvenBags job, const Columns width) {
  for (int64_t bag = 0, k = 0; bag < job.bags; ++bag, k += job.length) {
    ForParts<float>(width, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      auto sum = Splat(lanes, 0.0f);
      for (int64_t j = k; j < k + job.length; ++j) {
        const auto row = Load(lanes, job.table + job.ids[j] * int64_t{width} + i);
        sum += job.weights ? job.weights[j] * row : row;
        KeepScalar();
      }
      Store(job.pooled + bag * width + i, job.divisor == 1 ? sum : sum / job.divisor);
    });
  }
}

void SumEvenBags(const EvenBags& job) {
  WithWidths<1, 2, 3, 4, 8>(job.width, [&](auto width) { SumEvenBagsOf(job, width); });
}

int64_t CountIdsWithin(const int32_t* ids, int64_t count, uint32_t first, uint32_t rows) {
  int32_t within = 0;
  for (int64_t i = 0; i < count; ++i) within += ids[i] - first < rows;
  return within;
}

#if defined(__AVX2__)
// For each mask of eight bits, a byte for the position of each bit that is set.
constexpr struct SetBits {
  constexpr SetBits() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int bit = 7; bit >= 0; --bit) {
        if (mask >> bit & 1) of[mask] = of[mask] << 8 | bit;
      }
    }
  }
  uint64_t of[256] = {};
} kSetBits;
#endif

int64_t ListIdsWithin(const int32_t* ids, int64_t count, uint32_t first, uint32_t rows,
                      int32_t* kept_ids, int32_t* positions) {
  int64_t i = 0, kept = 0;
#if defined(__AVX2__)
  using Words = Vector<uint32_t, 8>;
  for (Words base = {}; i + 8 <= count; i += 8, base += 8) {
    const Words some = Read<Words>(ids + i);
    const int mask = _mm256_movemask_ps(BitCast<__m256>(some - first < rows));
    const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetBits.of[mask]));
    Write(kept_ids + kept, _mm256_permutevar8x32_epi32(BitCast<__m256i>(some), order));
    Write(positions + kept, BitCast<Words>(order) + base);
    kept += __builtin_popcount(mask);
  }
#endif
  for (; i < count; ++i) {
    const int32_t id = ids[i];
    positions[kept] = i, kept_ids[kept] = id;
    kept += id - first < rows;
  }
  return kept;
}

}  // namespace

void KERNEL_LEVEL::ListPairs(Kernels& kernels) {
  kernels.count_ids_within = CountIdsWithin;
  kernels.list_ids_within = ListIdsWithin;
  kernels.sum_even_bags = SumEvenBags;
  kernels.reduce_pairs = ReducePairs;
}

}  // namespace jax_aclnn
