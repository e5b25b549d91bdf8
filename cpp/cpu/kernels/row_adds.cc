// Kernels that add rows into a table, by the keys of the segment engine.
#include "cpu/kernels/numbers.h"
#include "cpu/kernels/terms.h"

namespace jax_aclnn {
namespace {

// Calls body(cells, offset of the term's row, k, its source) for each key, with both rows fetched
// ahead.
template <typename Cell, typename T, typename Columns, typename Body>
INLINE void ForKeys(const KeyedAdd& job, const Columns columns, const Body& body) {
  constexpr int64_t kRing = 32;  // The sources of the rows that are on their way.
  const Keys keys = job.keys;
  const int64_t width = job.terms.width, first = job.first_column;
  const TermSources sources(job.terms);
  const RowPrefetcher fetch_cells(job.table, width * sizeof(Cell), columns * sizeof(Cell),
                                  first * sizeof(Cell));
  const RowPrefetcher fetch_term(job.terms.rows, width * sizeof(T), columns * sizeof(T),
                                 first * sizeof(T));
  const int64_t ahead = Min(kRing, fetch_term.distance()), last = keys.count - 1;
  // Keys whose positions are close together find their sources and scales in the cache.
  const bool are_close =
      keys.count > 0 && InRange(keys.position(last) - keys.position(0), 4 * keys.count);
  const bool fetches_factors = (job.terms.sources.data || job.terms.scales) && !are_close;
  int64_t ring[kRing], latest = -1;
  const auto fetch = [&](int64_t i) INLINE_LAMBDA {
    if (fetches_factors)
      PrefetchFactors(job.terms, keys.position(Min(i + ahead, last)), sizeof(Wide<T>));
    const int64_t source = ring[i & (kRing - 1)] = sources[keys.position(i)];
    // The ids of a bag share a row. A mispredicted test costs less than fetching a long one again.
    if (columns * sizeof(T) < 4 * kCacheLineBytes || source != latest) fetch_term(latest = source);
    if (job.terms.scales_rows) __builtin_prefetch(job.terms.scales + source * sizeof(Wide<T>));
    if (!job.is_cached) fetch_cells(keys.id(i));
  };
  for (int64_t i = 0; i < Min(ahead, keys.count); ++i) fetch(i);
  for (int64_t i = 0; i < keys.count; ++i) {
    const int64_t source = ring[i & (kRing - 1)];
    if (i + ahead < keys.count) fetch(i + ahead);
    body(reinterpret_cast<Cell*>(job.table) + keys.id(i) * width + first, source * width + first,
         keys.position(i), source);
  }
}

template <typename Cell, typename T, typename Columns>
[[gnu::noinline]] void AddKeyedOf(const KeyedAdd job, const Columns columns) {
  const T* const rows = reinterpret_cast<const T*>(job.terms.rows);
  const auto* const scales = reinterpret_cast<const Wide<T>*>(job.terms.scales);
  ForKeys<Cell, T>(job, columns,
                   [&](Cell* cells, int64_t offset, int64_t k, int64_t source) INLINE_LAMBDA {
                     const Wide<T> scale =
                         kIsFloat<T> && scales ? scales[job.terms.scales_rows ? source : k] : 1;
                     ForLanes<Wide<T>>(columns, [&](int64_t i, auto lanes) INLINE_LAMBDA {
                       auto term = Load(lanes, rows + offset + i);
                       if constexpr (kIsFloat<T>) term *= scale;
                       Store(cells + i, Add<T>(Load(lanes, cells + i), term));
                     });
                   });
}

// This adds terms that have positions.
template <typename T>
void AddPickedOf(const KeyedAdd job) {
  const T* const rows = reinterpret_cast<const T*>(job.terms.rows);
  ForKeys<Wide<T>, T>(
      job, job.columns, [&](Wide<T>* cells, int64_t offset, int64_t k, int64_t) INLINE_LAMBDA {
        const int32_t position = k % job.terms.list_length;
        ForLanes<Wide<T>>(job.columns, [&](int64_t i, auto lanes) INLINE_LAMBDA {
          const auto picked = Load(lanes, job.terms.positions + offset + i) == position;
          const auto old = Load(lanes, cells + i), sum = old + Load(lanes, rows + offset + i);
          if constexpr (sizeof(Wide<T>) == 8 && lanes > 1) {
            Store(cells + i, __builtin_convertvector(picked, Vector<int64_t, lanes>) ? sum : old);
          } else {
            Store(cells + i, picked ? sum : old);
          }
        });
      });
}

void AddKeyed(const KeyedAdd& job) {
  if (job.terms.positions) {
    return WithFloat(job.terms.dtype, [&](auto tag) { AddPickedOf<TYPE_OF(tag)>(job); });
  }
  WithSummand(IsHalf(job.dtype) ? job.dtype : job.terms.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    if constexpr (kIsHalf<T>) {
      if (!IsHalf(job.dtype)) return AddKeyedOf<float, T>(job, job.columns);
      if (!IsHalf(job.terms.dtype)) return AddKeyedOf<T, float>(job, job.columns);
    }
    if constexpr (std::is_same_v<T, float>) {
      WithWidths<8, 16, 32, 64>(job.columns, [&](auto columns) { AddKeyedOf<T, T>(job, columns); });
    } else {
      AddKeyedOf<T, T>(job, job.columns);
    }
  });
}

}  // namespace

void KERNEL_LEVEL::ListRowAdds(Kernels& kernels) { kernels.add_keyed = AddKeyed; }

}  // namespace jax_aclnn
