// Kernels that have an id for every element.
#pragma once

#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

// One line of an ElementBox.
template <typename Cell, typename Id, typename Value>
struct Plane {
  Cell* table;
  const Id* ids;
  Value* values;
  int64_t bound, count, columns;
  ElementBox::Strides strides;
  uintptr_t next_table;  // Contiguous cells that the next line will visit, or 0.
};

// The two directions. Visit() pairs a cell of the table with a value, and Skip() has no cell.
struct Reading {
  template <typename T>
  static INLINE void Visit(const T* cell, T* value) {
    *value = *cell;
  }
  template <typename T>
  static INLINE void Skip(T* value) {
    *value = T{};
  }
};

struct Adding {
  template <typename Cell, typename T>
  static INLINE void Visit(Cell* cell, const T* value) {
    Store(cell, Add<T>(Load(cell), Load(value)));
  }
  static INLINE void Skip(const void*) {}
};

// Ids between two prefetches: a cache line of float32.
constexpr int64_t kBlock = 16;

template <typename Direction, typename Id, typename Value, typename CellOf>
INLINE bool VisitRun(const Id* ids, Value* values, int64_t count, int64_t bound,
                     const CellOf& cell_of) {
  bool all_valid = true;
#pragma GCC unroll 16
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids[i];
    if (__builtin_expect(InRange(id, bound), true)) {
      Direction::Visit(cell_of(id, i), values + i);
    } else {
      Direction::Skip(values + i);
      all_valid = false;
    }
  }
  return all_valid;
}

// Visits `count` neighbouring values. Random visits defeat the hardware prefetcher, so this also
// fetches as many cells of the next table, from `next` on.
template <typename Direction, typename Id, typename Value, typename CellOf>
INLINE bool VisitRunFetching(const Id* ids, Value* values, int64_t count, int64_t bound,
                             uintptr_t next, const CellOf& cell_of) {
  bool all_valid = true;
  int64_t first = 0;
  const auto cell_from_first = [&](int64_t id, int64_t i)
                                   INLINE_LAMBDA { return cell_of(id, first + i); };
  for (; first + kBlock <= count; first += kBlock) {
    for (size_t byte = 0; next && byte < kBlock * sizeof(Value); byte += kCacheLineBytes) {
      Prefetch(next + first * sizeof(Value) + byte);
    }
    all_valid &= VisitRun<Direction>(ids + first, values + first, kBlock, bound, cell_from_first);
  }
#pragma GCC unroll 1
  for (; first < count; ++first) {
    all_valid &= VisitRun<Direction>(ids + first, values + first, 1, bound, cell_from_first);
  }
  return all_valid;
}

// Rows of a tile lie too far apart for the hardware prefetcher.
constexpr int64_t kTileRowsAhead = 8;

template <typename Direction, typename Cell, typename Id, typename Value>
INLINE bool VisitPlane(const Plane<Cell, Id, Value> plane) {
  Cell* const table = plane.table;
  const ElementBox::Strides strides = plane.strides;
  if (plane.columns == 1 && strides.table <= 1 && strides.ids == 1 && strides.values == 1) {
    return VisitRunFetching<Direction>(plane.ids, plane.values, plane.count, plane.bound,
                                       plane.next_table,
                                       [=](int64_t id, int64_t) { return table + id; });
  }
  const bool is_tile = strides.values > plane.columns;
  const RowPrefetcher fetch_ids(plane.ids, strides.ids * sizeof(Id), plane.columns * sizeof(Id));
  const RowPrefetcher fetch_values(plane.values, strides.values * sizeof(Value),
                                   plane.columns * sizeof(Value));
  bool all_valid = true;
  for (int64_t k = 0; k < plane.count; ++k) {
    if (is_tile) {
      fetch_ids(k + kTileRowsAhead);
      fetch_values(k + kTileRowsAhead);
    }
    all_valid &= VisitRunFetching<Direction>(
        plane.ids + k * strides.ids, plane.values + k * strides.values, plane.columns, plane.bound,
        plane.next_table ? plane.next_table + k * plane.columns * sizeof(Value) : 0,
        [=](int64_t id, int64_t column) { return table + id * strides.table + column; });
  }
  return all_valid;
}

template <typename To, typename From>
INLINE void CopyCells(To* to, const From* from, int64_t count) {
  if constexpr (std::is_same_v<To, From>) {
    __builtin_memcpy(to, from, count * sizeof(To));
  } else {
    Convert(to, from, count);
  }
}

// Calls copy(row of the table, row of the packed copy, elements) for all of a line's table.
template <typename T, typename Cell, typename Copy>
INLINE void ForStagedRows(const ElementBox& box, T* table, Cell* staging, const Copy& copy) {
  const int64_t stride = box.strides.table;
  if (stride == box.columns) return copy(table, staging, box.bound * box.columns);
  const RowPrefetcher prefetch(table, stride * sizeof(T), box.columns * sizeof(T));
  for (int64_t row = 0; row < box.bound; ++row) {
    prefetch(row + kTileRowsAhead);
    copy(table + row * stride, staging + row * box.columns, box.columns);
  }
}

template <typename Direction, typename T, typename Cell, typename Id>
bool VisitBox(const ElementBox box, const Id* ids) {
  Cell* const staging = reinterpret_cast<Cell*>(box.staging);
  // Fetching the next table pays if the visits would touch most of it, and not much else.
  const bool fetch_next = box.strides.table == box.columns && box.line_strides.table != 0 &&
                          box.count <= 2 * box.bound && 2 * box.count >= box.bound;
  bool all_valid = true;
  for (int64_t line = 0; line < box.lines; ++line) {
    T* table = reinterpret_cast<T*>(box.table) + line * box.line_strides.table;
    Plane<Cell, Id, T> plane = {
        reinterpret_cast<Cell*>(table),
        ids + line * box.line_strides.ids,
        reinterpret_cast<T*>(box.values) + line * box.line_strides.values,
        box.bound,
        box.count,
        box.columns,
        box.strides,
        fetch_next ? AddressOfRow(table, box.line_strides.table, sizeof(T)) : 0};
    if (staging) {
      ForStagedRows(box, table, staging, [](T* row, Cell* staged, int64_t count) INLINE_LAMBDA {
        CopyCells(staged, row, count);
      });
      plane.table = staging;
      plane.strides.table = box.columns;
    }
    all_valid &= VisitPlane<Direction>(plane);
    if (staging && std::is_same_v<Direction, Adding>) {
      ForStagedRows(box, table, staging, [](T* row, Cell* staged, int64_t count) INLINE_LAMBDA {
        CopyCells(row, staged, count);
      });
    }
  }
  return all_valid;
}

template <int kBytes>
struct Element {
  char bytes[kBytes];
};

bool Gather(const ElementBox& box) {
  const auto gather = [&](auto size) {
    using T = Element<decltype(size){}>;
    return box.ids.Visit([&](const auto* ids) { return VisitBox<Reading, T, T>(box, ids); });
  };
  const int64_t size = SizeOf(box.dtype);
  if (size == 1) return gather(Constant<1>{});
  if (size == 2) return gather(Constant<2>{});
  if (size == 4) return gather(Constant<4>{});
  return size == 8 ? gather(Constant<8>{}) : gather(Constant<16>{});
}

bool ScatterAdd(const ElementBox& box) {
  return WithSummand(box.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    using Cell = std::conditional_t<kIsHalf<T>, float, T>;
    return box.ids.Visit([&](const auto* ids) { return VisitBox<Adding, T, Cell>(box, ids); });
  });
}

}  // namespace
}  // namespace jax_aclnn
