// Kernels that have an id for every element.
#include "cpu/kernels/caches.h"
#include "cpu/kernels/combine.h"

namespace jax_aclnn {
namespace {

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

// Leaves its visits to a Combiner, so that the walk is compiled once for all of those.
struct Combining {
  static INLINE void Skip(const void*) {}
};

// Enough visits to spread the cost of starting a loop, and few enough that the processor overlaps
// the reads of one block's ids with the visits of the one before.
constexpr int64_t kMostVisits = 128;
// A cache line of float32.
constexpr int64_t kPace = 16;
// Rows of a tile lie too far apart for the hardware prefetcher, which also stops at each page.
constexpr int64_t kTileRowsAhead = 16, kVisitsAhead = 512;

// The shape of a run of visits whose ids and values are neighbours in memory: part of a row, or
// several short rows, or several short lines.
class Block {
 public:
  Block(const ElementBox& box, int64_t stride)
      : bound_(box.bound), stride_(stride), combine_(CombinerFor(box.reduction, box.dtype)) {
    const auto follow = [](ElementBox::Strides step, int64_t size) {
      return size <= kMostVisits && step.ids == size && step.values == size;
    };
    const auto fits = [&](int64_t lines) {
      return bound_ * stride + (lines - 1) * box.line_strides.table + kMostVisits <= INT32_MAX;
    };
    columns = Min(box.columns, kMostVisits);
    if (follow(box.strides, box.columns)) rows = Min(box.count, kMostVisits / columns);
    if (rows == box.count && follow(box.line_strides, box.count * box.columns) && !box.staging) {
      lines = Min(box.lines, kMostVisits / (rows * columns));
      if (!fits(lines)) lines = 1;
    }
    offsets_fit_ = fits(lines) && bound_ <= INT32_MAX;
    const int64_t row_bytes = box.columns * SizeOf(box.dtype);
    uncached_ = bound_ * row_bytes > 4 * kCachedTableBytes;
    uint32_t* base = bases_;
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < columns; ++i) *base++ = line * box.line_strides.table + i;
      }
    }
  }

  // Checks and scales the ids with vectors, which leaves each visit without a branch. That is as
  // fast as a gather instruction, and serves sums and elements of any size too. Calls pace(i)
  // before every kPace visits, for prefetches, which would stall the visits if they came in one
  // burst.
  template <typename Direction, typename Cell, typename Id, typename Value, typename Pace>
  INLINE bool Visit(Cell* table, const Id* ids, Value* values, int64_t count,
                    const Pace& pace) const {
    using Unsigned = std::make_unsigned_t<Id>;
    const Unsigned bound = bound_;
    const uint32_t stride = stride_;
    alignas(kCacheLineBytes) uint32_t offsets[kMostVisits];
    Unsigned largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Unsigned id = ids[i];
      largest = id > largest ? id : largest;
      offsets[i] = static_cast<uint32_t>(id) * stride + bases_[i];
    }
    if (largest >= bound || !offsets_fit_) return VisitEach<Direction>(table, ids, values, count);
    if (uncached_) {
      for (int64_t i = 0; i < count; ++i) Prefetch(AddressOfRow(table, offsets[i], sizeof(Cell)));
    }
    int64_t i = 0;
    for (; i + kPace <= count; i += kPace) {
      pace(i);
      VisitRun<Direction>(table, offsets + i, values + i, Constant<kPace>{});
    }
    if (i < count) pace(i);
    pace(count - 1);  // A run that starts inside a cache line can end in one more.
    VisitRun<Direction>(table, offsets + i, values + i, count - i);
    return true;
  }

  int64_t lines = 1, rows = 1, columns;

 private:
  template <typename Direction, typename Cell, typename Value, typename Count>
  INLINE void VisitRun(Cell* table, const uint32_t* offsets, Value* values, Count count) const {
    const auto visit = [&](int64_t i) INLINE_LAMBDA {
      if constexpr (!std::is_same_v<Direction, Combining>) {
        Direction::Visit(table + offsets[i], values + i);
        KeepScalar();
      }
    };
    if constexpr (std::is_same_v<Direction, Combining>) {
      combine_(table, offsets, values, count);
    } else if constexpr (std::is_integral_v<Count>) {
      for (int64_t i = 0; i < count; ++i) visit(i);
    } else {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kPace; ++i) visit(i);
    }
  }

  template <typename Direction, typename Cell, typename Id, typename Value>
  [[gnu::noinline]] bool VisitEach(Cell* table, const Id* ids, Value* values, int64_t count) const {
    bool all_valid = true;
    for (int64_t i = 0; i < count; ++i) {
      if (InRange(ids[i], bound_)) {
        VisitRun<Direction>(table + ids[i] * stride_, bases_ + i, values + i, 1);
      } else {
        Direction::Skip(values + i);
        all_valid = false;
      }
    }
    return all_valid;
  }

  alignas(kCacheLineBytes) uint32_t bases_[kMostVisits];  // Each visit's cell, if its id were 0.
  int64_t bound_, stride_;
  Combiner combine_;
  bool offsets_fit_;
  bool uncached_;  // Far too large for the second-level cache, so that most visits would miss it.
};

template <typename To, typename From>
INLINE void CopyCells(To* to, const From* from, int64_t count) {
  if constexpr (std::is_same_v<To, From>) {
    __builtin_memcpy(to, from, count * sizeof(To));
  } else {
    Convert(to, from, count);
  }
}

// Copies a line's table, `strided`, to or from its packed copy.
template <bool kPacks, typename Cell, typename T>
[[gnu::noinline]] void CopyTable(const ElementBox& box, T* strided, Cell* packed) {
  const bool is_packed = box.strides.table == box.columns;
  const int64_t rows = is_packed ? 1 : box.bound, size = box.bound / rows * box.columns;
  const RowPrefetcher prefetch(strided, box.strides.table * sizeof(T), size * sizeof(T));
  for (int64_t row = 0; row < rows; ++row, packed += size) {
    if (!is_packed) prefetch(row + kTileRowsAhead);
    T* const cells = strided + row * box.strides.table;
    if constexpr (kPacks) {
      CopyCells(packed, cells, size);
    } else {
      CopyCells(cells, packed, size);
    }
  }
}

// Streaming stores that leave cache lines partly written are very slow.
template <typename T>
INLINE bool FillsCacheLines(const ElementBox& box, const Block& block) {
  const int64_t steps = (block.lines * block.rows * block.columns) |
                        (block.rows == 1 ? box.strides.values : 0) |
                        (block.lines == 1 ? box.line_strides.values : 0);
  return (reinterpret_cast<uintptr_t>(box.values) | (steps * sizeof(T))) % kCacheLineBytes == 0;
}

template <typename Direction, typename T, typename Cell, typename Id>
bool VisitBox(const ElementBox box, const Id* box_ids) {
  constexpr bool kReads = std::is_same_v<Direction, Reading>;
  Cell* const staging = reinterpret_cast<Cell*>(box.staging);
  const Block block(box, staging ? box.columns : box.strides.table);
  const bool is_tile = box.strides.values > box.columns;
  const int64_t ahead = is_tile ? kTileRowsAhead * box.strides.values : kVisitsAhead;
  const bool stream = kReads && box.stream && FillsCacheLines<T>(box, block);
  // Random visits defeat the hardware prefetcher, so each block fetches as many cells of the next
  // line's table. That pays if the visits would touch most of it, and not much else.
  const bool fetch_next = box.strides.table == box.columns && box.line_strides.table != 0 &&
                          box.count <= 2 * box.bound && 2 * box.count >= box.bound &&
                          block.lines == 1 && box.initial;
  bool all_valid = true;
  for (int64_t line = 0; line < box.lines; line += block.lines) {
    T* const table = reinterpret_cast<T*>(box.table) + line * box.line_strides.table;
    const T* const initial =
        box.initial ? reinterpret_cast<const T*>(box.initial) + line * box.line_strides.table
                    : nullptr;
    if (staging && initial) CopyTable<true>(box, initial, staging);
    if (staging && !initial) ZeroBytes(box.staging, box.bound * box.columns * sizeof(Cell));
    Cell* const cells = staging ? staging : reinterpret_cast<Cell*>(table);
    uintptr_t next = AddressOfRow(initial, box.line_strides.table, sizeof(T));
    for (int64_t k = 0; k < box.count; k += block.rows) {
      for (int64_t column = 0; column < box.columns; column += block.columns) {
        const Id* const ids = box_ids + line * box.line_strides.ids + k * box.strides.ids + column;
        T* const values = reinterpret_cast<T*>(box.values) + line * box.line_strides.values +
                          k * box.strides.values + column;
        const int64_t count = Min(block.lines, box.lines - line) * Min(block.rows, box.count - k) *
                              Min(block.columns, box.columns - column);
        const int64_t bytes = count * sizeof(T);
        const auto pace = [&](int64_t i) INLINE_LAMBDA {
          Prefetch(AddressOfRow(ids, ahead + i, sizeof(Id)));
          if (sizeof(Id) == 8) Prefetch(AddressOfRow(ids, ahead + i + kPace / 2, sizeof(Id)));
          if (!stream) Prefetch(AddressOfRow(values, ahead + i, sizeof(T)));
          if (fetch_next) Prefetch(next + i * sizeof(T));
        };
        alignas(kCacheLineBytes) T gathered[kMostVisits];
        all_valid &=
            block.Visit<Direction>(cells + column, ids, stream ? gathered : values, count, pace);
        next += bytes;
        if (stream) StreamBytes(Bytes(values), Bytes(gathered), bytes);
      }
    }
    if (staging && !kReads) CopyTable<false>(box, table, staging);
  }
  if (stream) FinishStreaming();
  return all_valid;
}

template <typename Direction>
bool VisitElements(const ElementBox& box) {
  return WithElement(box.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    return box.ids.Visit([&](const auto* ids) { return VisitBox<Direction, T, T>(box, ids); });
  });
}

bool Gather(const ElementBox& box) { return VisitElements<Reading>(box); }
bool ScatterBox(const ElementBox& box) { return VisitElements<Combining>(box); }

bool ScatterAdd(const ElementBox& box) {
  return WithSummand(box.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    using Cell = std::conditional_t<kIsHalf<T>, float, T>;
    return box.ids.Visit([&](const auto* ids) { return VisitBox<Adding, T, Cell>(box, ids); });
  });
}

}  // namespace

void KERNEL_LEVEL::ListGather(Kernels& kernels) {
  kernels.gather = Gather;
  kernels.scatter_add = ScatterAdd;
  kernels.scatter = ScatterBox;
  kernels.column_extreme = ExtremeOfColumn;
}

}  // namespace jax_aclnn
