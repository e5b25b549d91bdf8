// Kernels that add rows into a table.
#pragma once

#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

template <typename T, typename Id, typename Columns>
bool AddRowsOf(const RowAdd job, const Id* ids, const Columns columns) {
  const int64_t width = job.terms.width;
  Wide<T>* const table = reinterpret_cast<Wide<T>*>(job.table) + job.first_column;
  const T* const rows = reinterpret_cast<const T*>(job.terms.rows) + job.first_column;
  const RowPrefetcher prefetch(table, width * sizeof(Wide<T>), columns * sizeof(Wide<T>));
  const int64_t ahead = prefetch.distance();
  bool all_valid = true;
  for (int64_t k = 0; k < job.count; ++k) {
    if (k + ahead < job.count) prefetch(ids[k + ahead]);
    if (__builtin_expect(InRange(ids[k], job.bound), true)) {
      AddRow(table + ids[k] * width, rows + k * width, columns);
    } else {
      all_valid = false;
    }
  }
  return all_valid;
}

bool AddRows(const RowAdd& job) {
  return WithSummand(job.terms.dtype, [&](auto tag) {
    return job.ids.Visit([&](const auto* ids) {
      if (job.columns == 1) return AddRowsOf<TYPE_OF(tag)>(job, ids, Constant<1>{});
      return AddRowsOf<TYPE_OF(tag)>(job, ids, job.columns);
    });
  });
}

// Reads sorted keys from first to last, and the terms that they name.
template <typename T>
class SortedTerms {
 public:
  INLINE SortedTerms(const Keys& keys, const Terms& terms, int64_t first_column, int64_t columns)
      : keys_(keys),
        terms_(terms),
        rows_(reinterpret_cast<const T*>(terms.rows) + first_column),
        first_column_(first_column),
        columns_(columns),
        prefetch_(rows_, terms.width * sizeof(T), columns * sizeof(T)),
        ahead_(prefetch_.distance()) {}

  INLINE bool done() const { return next_ == keys_.count; }
  INLINE int64_t id() const { return IdAt(next_); }
  INLINE int64_t upcoming_id() const { return IdAt(Min(next_ + ahead_, keys_.count - 1)); }

  // Adds all the terms of id() to `sums`, and moves on to the next id.
  INLINE void AddTo(Wide<T>* sums) {
    const int64_t current = id();
    do {
      if (next_ + 2 * ahead_ < keys_.count) PrefetchFactors(TermAt(next_ + 2 * ahead_));
      if (next_ + ahead_ < keys_.count) prefetch_(SourceOf(TermAt(next_ + ahead_)));
      AddTerm(sums, TermAt(next_));
    } while (++next_ < keys_.count && id() == current);
  }

 private:
  INLINE int64_t IdAt(int64_t i) const { return keys_.data[i] >> keys_.shift; }
  INLINE int64_t TermAt(int64_t i) const {
    return keys_.data[i] & ((uint64_t{1} << keys_.shift) - 1);
  }
  INLINE int64_t SourceOf(int64_t k) const { return terms_.sources.data ? terms_.sources[k] : k; }

  INLINE void PrefetchFactors(int64_t k) const {
    if (terms_.sources.data) __builtin_prefetch((terms_.sources + k).data);
    if (terms_.scales) __builtin_prefetch(terms_.scales + k * sizeof(Wide<T>));
  }

  INLINE void AddTerm(Wide<T>* sums, int64_t k) const {
    const int64_t offset = SourceOf(k) * terms_.width;
    const T* row = rows_ + offset;
    if constexpr (kIsFloat<T>) {
      if (terms_.scales) {
        const Wide<T> scale = reinterpret_cast<const Wide<T>*>(terms_.scales)[k];
        return AddScaledRow(sums, row, scale, columns_);
      }
      if (terms_.positions) {
        const int32_t* positions = terms_.positions + offset + first_column_;
        const int32_t position = k % terms_.list_length;
        for (int64_t i = 0; i < columns_; ++i) {
          if (positions[i] == position) sums[i] += Load(row + i);
        }
        return;
      }
    }
    AddRow(sums, row, columns_);
  }

  const Keys keys_;
  const Terms terms_;
  const T* const rows_;
  const int64_t first_column_, columns_;
  const RowPrefetcher prefetch_;
  const int64_t ahead_;
  int64_t next_ = 0;
};

template <typename Cell, typename T>
void AddSortedOf(const SortedAdd job) {
  const int64_t width = job.terms.width;
  Cell* const table = reinterpret_cast<Cell*>(job.table) + job.first_column;
  const RowPrefetcher prefetch(table, width * sizeof(Cell), job.columns * sizeof(Cell));
  for (SortedTerms<T> terms(job.keys, job.terms, job.first_column, job.columns); !terms.done();) {
    prefetch(terms.upcoming_id());
    Cell* const row = table + terms.id() * width;
    auto* const sums = reinterpret_cast<Wide<T>*>(job.scratch);
    if (job.merge_first) {
      Clear(sums, job.columns);
      terms.AddTo(sums);
      ForLanes<Wide<T>>(job.columns, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        Store(row + i, Add<T>(Load(lanes, row + i), Load(lanes, sums + i)));
      });
    } else if constexpr (kIsHalf<Cell>) {
      Convert(sums, row, job.columns);
      terms.AddTo(sums);
      Convert(row, sums, job.columns);
    } else {
      terms.AddTo(reinterpret_cast<Wide<T>*>(row));
    }
  }
}

void AddSorted(const SortedAdd& job) {
  WithSummand(job.dtype, [&](auto tag) {
    using Cell = TYPE_OF(tag);
    if constexpr (kIsHalf<Cell>) {
      if (job.terms.dtype != job.dtype) return AddSortedOf<Cell, float>(job);
    }
    AddSortedOf<Cell, Cell>(job);
  });
}

}  // namespace
}  // namespace jax_aclnn
