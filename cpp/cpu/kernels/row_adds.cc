// Kernels that add rows into a table.
#include "cpu/kernels/numbers.h"
#include "cpu/kernels/terms.h"

namespace jax_aclnn {
namespace {

template <typename T, typename Id, typename Columns>
[[gnu::noinline]] bool AddRowsOf(const RowAdd job, const Id* ids, const Columns columns) {
  const int64_t width = job.terms.width;
  Wide<T>* const table = reinterpret_cast<Wide<T>*>(job.table) + job.first_column;
  const T* const rows = reinterpret_cast<const T*>(job.terms.rows) + job.first_column;
  const RowPrefetcher prefetch(table, width * sizeof(Wide<T>), columns * sizeof(Wide<T>));
  const int64_t ahead = prefetch.distance();
  const bool cached = job.bound * width * int64_t{sizeof(Wide<T>)} <= kCachedTableBytes;
  const int64_t fetched = cached ? 0 : job.count - ahead;
  bool all_valid = true;
  const auto add = [&](int64_t k) INLINE_LAMBDA {
    if (__builtin_expect(InRange(ids[k], job.bound), true)) {
      AddRow(table + ids[k] * width, rows + k * width, columns);
    } else {
      all_valid = false;
    }
  };
  int64_t k = 0;
  // The branches of the second loop would be much of the work of a short row.
  if (!std::is_integral_v<Columns> && cached) {
    for (; k + 1 < job.count; k += 2) add(k), add(k + 1);
  }
  for (; k < job.count; ++k) {
    if (k < fetched) prefetch(ids[k + ahead]);
    add(k);
  }
  return all_valid;
}

// On a row shorter than any vector, the loop over it would cost more than its sums.
constexpr int64_t kMostShortColumns = 3;

template <typename T>
bool AddShortRowsOf(const RowAdd& job) {
  return job.ids.Visit([&](const auto* ids) {
    if (job.columns == 1) return AddRowsOf<T>(job, ids, Constant<1>{});
    if (job.columns == 2) return AddRowsOf<T>(job, ids, Constant<2>{});
    return AddRowsOf<T>(job, ids, Constant<kMostShortColumns>{});
  });
}

bool AddRows(const RowAdd& job) {
  if (0 < job.columns && job.columns <= kMostShortColumns) {
    return job.terms.dtype == Dtype::kFloat16 ? AddShortRowsOf<Float16>(job)
                                              : baseline::AddShortRows(job);
  }
  return WithSummand(job.terms.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    return job.ids.Visit([&](const auto* ids) { return AddRowsOf<T>(job, ids, job.columns); });
  });
}

// Calls body(cells, offset of the term's row, k) for each key, with both rows fetched ahead.
template <typename Cell, typename T, typename Body>
INLINE void ForKeys(const KeyedAdd& job, const Body& body) {
  const Keys keys = job.keys;
  const int64_t width = job.terms.width, first = job.first_column;
  const TermSources sources(job.terms);
  const RowPrefetcher fetch_cells(job.table, width * sizeof(Cell), job.columns * sizeof(Cell),
                                  first * sizeof(Cell));
  const RowPrefetcher fetch_term(job.terms.rows, width * sizeof(T), job.columns * sizeof(T),
                                 first * sizeof(T));
  // Half as far as for one array, because two are being fetched.
  const int64_t ahead = fetch_term.distance() / 2, last = keys.count - 1;
  const bool has_factors = job.terms.sources.data || job.terms.scales;
  for (int64_t i = -Min(ahead, keys.count); i < keys.count; ++i) {
    if (has_factors)
      PrefetchFactors(job.terms, keys.position(Min(i + 2 * ahead, last)), sizeof(Wide<T>));
    const int64_t later = Min(i + ahead, last);
    fetch_term(sources[keys.position(later)]);
    if (!job.is_cached) fetch_cells(keys.id(later));
    if (i < 0) continue;
    const int64_t k = keys.position(i);
    body(reinterpret_cast<Cell*>(job.table) + keys.id(i) * width + first,
         sources[k] * width + first, k);
  }
}

template <typename Cell, typename T>
void AddKeyedOf(const KeyedAdd job) {
  const T* const rows = reinterpret_cast<const T*>(job.terms.rows);
  const auto* const scales = reinterpret_cast<const Wide<T>*>(job.terms.scales);
  ForKeys<Cell, T>(job, [&](Cell* cells, int64_t offset, int64_t k) INLINE_LAMBDA {
    const Wide<T> scale = kIsFloat<T> && scales ? scales[k] : 1;
    ForLanes<Wide<T>>(job.columns, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      auto term = Load(lanes, rows + offset + i);
      if constexpr (kIsFloat<T>) term *= scale;
      Store(cells + i, Add<T>(Load(lanes, cells + i), term));
    });
  });
}

// For terms with positions.
template <typename T>
void AddPickedOf(const KeyedAdd job) {
  const T* const rows = reinterpret_cast<const T*>(job.terms.rows);
  ForKeys<Wide<T>, T>(job, [&](Wide<T>* cells, int64_t offset, int64_t k) INLINE_LAMBDA {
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
      if (!IsHalf(job.dtype)) return AddKeyedOf<float, T>(job);
      if (!IsHalf(job.terms.dtype)) return AddKeyedOf<T, float>(job);
    }
    AddKeyedOf<T, T>(job);
  });
}

}  // namespace

#if !defined(__AVX2__)
bool baseline::AddShortRows(const RowAdd& job) {
  return WithSummand(job.terms.dtype, [&](auto tag) { return AddShortRowsOf<TYPE_OF(tag)>(job); });
}
#endif

void KERNEL_LEVEL::ListRowAdds(Kernels& kernels) {
  kernels.add_rows = AddRows;
  kernels.add_keyed = AddKeyed;
}

}  // namespace jax_aclnn
