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

// Enough visits to spread the cost of starting a loop, and few enough that the processor overlaps
// the reads of one block's ids with the visits of the one before.
constexpr int64_t kMostVisits = 128;
// This many float32 values fill a cache line.
constexpr int64_t kPace = 16;
// Rows of a tile lie too far apart for the hardware prefetcher, which also stops at each page.
constexpr int64_t kTileRowsAhead = 16, kVisitsAhead = 512;

// What to fetch before every kPace visits. In one burst, the prefetches would stall the visits.
struct Pace {
  INLINE void operator()(int64_t i, int64_t value_bytes) const {
    Prefetch(ids + i * id_bytes);
    if (__builtin_expect(id_bytes == 8, false)) Prefetch(ids + i * id_bytes + kCacheLineBytes);
    if (__builtin_expect(values != 0, true)) Prefetch(values + i * value_bytes);
    if (next_table) Prefetch(next_table + i * value_bytes);
  }

  int64_t id_bytes;
  uintptr_t ids, values, next_table;  // Zero leaves out either of the last two.
};

// Calls body(i, visits) so as to cover [0, count).
template <typename Body>
INLINE void ForPaces(int64_t count, const Pace pace, int64_t value_bytes, const Body& body) {
  int64_t i = 0;
  for (; i + kPace <= count; i += kPace) {
    pace(i, value_bytes);
    body(i, Constant<kPace>{});
  }
  if (i < count) pace(i, value_bytes);
  pace(count - 1, value_bytes);  // A run that starts inside a cache line can end in one more.
  if (i < count) body(i, count - i);
}

// The shape of a run of visits whose ids and values are neighbours in memory: part of a row, or
// several short rows, or several short lines.
class Block {
 public:
  Block(const ElementBox& box, int64_t stride) : bound_(box.bound), stride_(stride) {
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
    uncached = bound_ * row_bytes > 4 * kCachedTableBytes;
    uint32_t* base = bases_;
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < columns; ++i) *base++ = line * box.line_strides.table + i;
      }
    }
  }

  // Checks and scales the ids with vectors, which leaves each visit without a branch. That is as
  // fast as a gather instruction, and serves sums and elements of any size too. If this returns
  // false, VisitEach() must serve. With kPads, an id of -1 counts as 0.
  template <bool kPads, typename Id>
  INLINE bool FindOffsets(const Id* ids, int64_t count, uint32_t* __restrict offsets) const {
    using Unsigned = std::make_unsigned_t<Id>;
    const uint32_t stride = stride_;
    Unsigned largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Unsigned id = kPads && ids[i] == -1 ? 0 : ids[i];
      largest = id > largest ? id : largest;
      offsets[i] = static_cast<uint32_t>(id) * stride + bases_[i];
    }
    return largest < static_cast<Unsigned>(bound_) && offsets_fit_;
  }

  // Calls visit(offset of the cell, i), or else skip(i).
  template <typename Visit, typename Skip>
  INLINE bool VisitEach(Ids ids, int64_t count, const Visit& visit, const Skip& skip) const {
    const int64_t bound = bound_, stride = stride_;
    bool all_valid = true;
    for (int64_t i = 0; i < count; ++i) {
      if (const int64_t id = ids[i]; InRange(id, bound)) {
        visit(id * stride + bases_[i], i);
      } else {
        skip(i);
        all_valid = false;
      }
    }
    return all_valid;
  }

  int64_t lines = 1, rows = 1, columns;
  bool uncached;  // Far too large for the second-level cache, so that most visits would miss it.

 private:
  alignas(kCacheLineBytes) uint32_t bases_[kMostVisits];  // Each visit's cell, if its id were 0.
  int64_t bound_, stride_;
  bool offsets_fit_;
};

// All that depends on the dtype and the direction, so that the walk is compiled once.
struct Visitor {
  int64_t cell_bytes;
  void (*visit)(const Visitor&, char* cells, const uint32_t* offsets, char* values, int64_t count,
                const Pace&);
  bool (*visit_each)(const Visitor&, const Block&, char* cells, Ids, char* values, int64_t count);
  // Between a line's table and its packed copy.
  void (*pack)(char* to, const char* from, int64_t count) = nullptr;
  void (*unpack)(char* to, const char* from, int64_t count) = nullptr;
  Combiner combine = nullptr;
};

template <typename Direction, typename Cell, typename T>
INLINE void VisitAll(const Visitor&, char* cells, const uint32_t* offsets, char* values,
                     int64_t count, const Pace& pace) {
  ForPaces(count, pace, sizeof(T), [&](int64_t first, auto visits) INLINE_LAMBDA {
    const auto visit = [&](int64_t i) INLINE_LAMBDA {
      Direction::Visit(reinterpret_cast<Cell*>(cells) + offsets[first + i],
                       reinterpret_cast<T*>(values) + first + i);
      KeepScalar();
    };
    if constexpr (std::is_integral_v<decltype(visits)>) {
      for (int64_t i = 0; i < visits; ++i) visit(i);
    } else {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kPace; ++i) visit(i);
    }
  });
}

template <typename Direction, typename Cell, typename T>
bool VisitValid(const Visitor&, const Block& block, char* cells, Ids ids, char* bytes,
                int64_t count) {
  T* const values = reinterpret_cast<T*>(bytes);
  return block.VisitEach(
      ids, count,
      [&](int64_t offset, int64_t i)
          INLINE_LAMBDA { Direction::Visit(reinterpret_cast<Cell*>(cells) + offset, values + i); },
      [&](int64_t i) INLINE_LAMBDA { Direction::Skip(values + i); });
}

void CombineAll(const Visitor& visitor, char* cells, const uint32_t* offsets, char* values,
                int64_t count, const Pace& pace) {
  const int64_t size = visitor.cell_bytes;
  ForPaces(count, pace, size, [&](int64_t i, int64_t visits) INLINE_LAMBDA {
    visitor.combine(cells, offsets + i, values + i * size, visits);
  });
}

bool CombineValid(const Visitor& visitor, const Block& block, char* cells, Ids ids, char* values,
                  int64_t count) {
  const int64_t size = visitor.cell_bytes;
  const uint32_t zero = 0;
  return block.VisitEach(
      ids, count,
      [&](int64_t offset, int64_t i)
          INLINE_LAMBDA { visitor.combine(cells + offset * size, &zero, values + i * size, 1); },
      [](int64_t) {});
}

template <typename To, typename From>
void ConvertCells(char* to, const char* from, int64_t count) {
  Convert(reinterpret_cast<To*>(to), reinterpret_cast<const From*>(from), count);
}

// Copies a line's table to its packed copy, or else from it.
[[gnu::noinline]] void CopyTable(const ElementBox& box, const Visitor& visitor, bool packs,
                                 char* to, const char* from) {
  const bool is_packed = box.strides.table == box.columns;
  const int64_t rows = is_packed ? 1 : box.bound, size = box.bound / rows * box.columns;
  const int64_t strided_step = box.strides.table * SizeOf(box.dtype),
                packed_step = size * visitor.cell_bytes;
  const int64_t to_step = packs ? packed_step : strided_step,
                from_step = packs ? strided_step : packed_step;
  const auto convert = packs ? visitor.pack : visitor.unpack;
  const RowPrefetcher prefetch(packs ? from : to, strided_step, size * SizeOf(box.dtype));
  for (int64_t row = 0; row < rows; ++row) {
    if (!is_packed) prefetch(row + kTileRowsAhead);
    if (convert) {
      convert(to + row * to_step, from + row * from_step, size);
    } else {
      __builtin_memcpy(to + row * to_step, from + row * from_step, packed_step);
    }
  }
}

// Streaming stores that leave cache lines partly written are very slow.
INLINE bool FillsCacheLines(const ElementBox& box, const Block& block) {
  const int64_t steps = (block.lines * block.rows * block.columns) |
                        (block.rows == 1 ? box.strides.values : 0) |
                        (block.lines == 1 ? box.line_strides.values : 0);
  return (reinterpret_cast<uintptr_t>(box.values) | (steps * SizeOf(box.dtype))) %
             kCacheLineBytes ==
         0;
}

// Sets to zero each value whose id is -1.
template <typename Id>
INLINE void ZeroPadding(char* __restrict values, int64_t size, const Id* ids, int64_t count) {
  const auto zero = [&](auto bits, int64_t words) INLINE_LAMBDA {
    using Bits = decltype(bits);
    for (int64_t i = 0; i < count * words; ++i) {
      char* const word = values + i * sizeof(Bits);
      Write(word, static_cast<Bits>(Read<Bits>(word) & -(ids[i / words] >= 0)));
    }
  };
  if (size == 1) return zero(uint8_t{}, 1);
  if (size == 2) return zero(uint16_t{}, 1);
  if (size == 4) return zero(uint32_t{}, 1);
  size == 8 ? zero(int64_t{}, 1) : zero(int64_t{}, 2);
}

// kVisit is visitor.visit, if that is to be inlined.
template <auto kVisit = nullptr, typename Id>
bool VisitBoxBy(const ElementBox box, const Visitor& visitor, bool reads, const Id* box_ids) {
  constexpr bool kInlines = !std::is_null_pointer_v<decltype(kVisit)>;
  const int64_t size = kInlines ? 4 : SizeOf(box.dtype);
  const int64_t cell_bytes = kInlines ? 4 : visitor.cell_bytes;
  char* const staging = box.staging;
  const Block block(box, staging ? box.columns : box.strides.table);
  const bool is_tile = box.strides.values > box.columns;
  const int64_t ahead = is_tile ? kTileRowsAhead * box.strides.values : kVisitsAhead;
  const bool pads = reads && box.pads;
  const bool stream = reads && box.stream && FillsCacheLines(box, block);
  // Random visits defeat the hardware prefetcher, so each block fetches as many cells of the next
  // line's table. That pays if the visits would touch most of it, and not much else.
  const bool fetch_next = box.strides.table == box.columns && box.line_strides.table != 0 &&
                          box.count <= 2 * box.bound && 2 * box.count >= box.bound &&
                          block.lines == 1 && box.initial;
  bool all_valid = true;
  for (int64_t line = 0; line < box.lines; line += block.lines) {
    const int64_t line_offset = line * box.line_strides.table * size;
    char* const table = box.table + line_offset;
    const char* const initial = box.initial ? box.initial + line_offset : nullptr;
    if (staging && initial) CopyTable(box, visitor, true, staging, initial);
    if (staging && !initial) ZeroBytes(staging, box.bound * box.columns * cell_bytes);
    uintptr_t next = AddressOfRow(initial, box.line_strides.table, size);
    for (int64_t k = 0; k < box.count; k += block.rows) {
      for (int64_t column = 0; column < box.columns; column += block.columns) {
        const Id* const ids = box_ids + line * box.line_strides.ids + k * box.strides.ids + column;
        char* const values =
            box.values + (line * box.line_strides.values + k * box.strides.values + column) * size;
        char* const cells = (staging ? staging : table) + column * cell_bytes;
        const int64_t count = Min(block.lines, box.lines - line) * Min(block.rows, box.count - k) *
                              Min(block.columns, box.columns - column);
        alignas(kCacheLineBytes) char gathered[kMostVisits * sizeof(Complex<double>)];
        alignas(kCacheLineBytes) uint32_t offsets[kMostVisits];
        char* const visited = stream ? gathered : values;
        if (pads ? block.FindOffsets<true>(ids, count, offsets)
                 : block.FindOffsets<false>(ids, count, offsets)) {
          if (block.uncached) {
#pragma GCC unroll 4
            for (int64_t i = 0; i < count; ++i)
              Prefetch(AddressOfRow(cells, offsets[i], cell_bytes));
          }
          const Pace pace = {sizeof(Id), AddressOfRow(ids, ahead, sizeof(Id)),
                             stream ? 0 : AddressOfRow(values, ahead, size), fetch_next ? next : 0};
          if constexpr (kInlines) {
            kVisit(visitor, cells, offsets, visited, count, pace);
          } else {
            visitor.visit(visitor, cells, offsets, visited, count, pace);
          }
          if (pads) ZeroPadding(visited, size, ids, count);
        } else {
          all_valid &=
              visitor.visit_each(visitor, block, cells, {ids, sizeof(Id) == 8}, visited, count);
        }
        next += count * size;
        if (stream) StreamBytes(values, gathered, count * size);
      }
    }
    if (staging && !reads) CopyTable(box, visitor, false, table, staging);
  }
  if (stream) FinishStreaming();
  return all_valid;
}

[[gnu::noinline]] bool VisitBox(const ElementBox& box, const Visitor& visitor, bool reads = false) {
  // A call for each block costs 5%, so the commonest cases have walks of their own.
  constexpr auto kRead = VisitAll<Reading, Element<4>, Element<4>>;
  constexpr auto kAdd = VisitAll<Adding, float, float>;
  if (!box.ids.wide) {
    const auto* const ids = static_cast<const int32_t*>(box.ids.data);
    if (visitor.visit == kRead) return VisitBoxBy<kRead>(box, visitor, true, ids);
    if (visitor.visit == kAdd) return VisitBoxBy<kAdd>(box, visitor, false, ids);
  }
  return box.ids.Visit([&](const auto* ids) { return VisitBoxBy(box, visitor, reads, ids); });
}

template <typename Direction, typename Cell, typename T>
INLINE Visitor VisitorOf() {
  Visitor visitor = {sizeof(Cell), VisitAll<Direction, Cell, T>, VisitValid<Direction, Cell, T>};
  if constexpr (kIsHalf<T>) {
    visitor.pack = ConvertCells<Cell, T>;
    visitor.unpack = ConvertCells<T, Cell>;
  }
  return visitor;
}

bool Gather(const ElementBox& box) {
  const auto reader = [](auto tag) { return VisitorOf<Reading, TYPE_OF(tag), TYPE_OF(tag)>(); };
  return VisitBox(box, WithElement(box.dtype, reader), /*reads=*/true);
}

bool ScatterAdd(const ElementBox& box) {
  const auto adder = [](auto tag) {
    using T = TYPE_OF(tag);
    return VisitorOf<Adding, std::conditional_t<kIsHalf<T>, float, T>, T>();
  };
  return VisitBox(box, WithSummand(box.dtype, adder));
}

bool ScatterBox(const ElementBox& box) {
  const bool compares = box.reduction == Reduction::kMax || box.reduction == Reduction::kMin;
  Visitor visitor = {SizeOf(box.dtype), CombineAll, CombineValid};
  visitor.combine = compares && box.dtype == Dtype::kFloat16
                        ? ExtremeCombiner<Float16>(box.reduction)
                        : baseline::CombinerFor(box.reduction, box.dtype);
  return VisitBox(box, visitor);
}

}  // namespace

void KERNEL_LEVEL::ListGather(Kernels& kernels) {
  kernels.gather = Gather;
  kernels.scatter_add = ScatterAdd;
  kernels.scatter = ScatterBox;
}

}  // namespace jax_aclnn
