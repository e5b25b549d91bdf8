// gather and scatter_add, which transpose into each other, and scatter.
#include "args/gather.h"

#include <atomic>

#include "core/axes.h"
#include "cpu/handlers.h"
#include "cpu/pairs.h"
#include "cpu/row_writes.h"
#include "cpu/simd.h"
#include "host/index.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

// A tile of the table is visited at random, so it should stay in the second-level cache.
constexpr int64_t kTileBytes = 512 << 10;
// Narrower tiles would use only part of each cache line of the ids and values. Twice this is much
// faster, so tiles get this narrow only to feed more threads.
constexpr int64_t kFewestTileColumns = 16;
// A tile is worth copying if it has at most this many cells for each visit.
constexpr int64_t kMostStagedCellsPerVisit = 4;
// A larger tile misses the cache even when it is packed. Only sums of half types copy one.
constexpr int64_t kMostStagedBytes = 8 << 20;
// Sorting costs about as much as this many direct passes.
constexpr int64_t kSortSlowdown = 16;

// The walk as planes of [count, columns], cut into tiles of columns that are independent.
class Walk {
 public:
  Walk(const GatherArgs& op, Ids ids, int64_t cell_bytes)
      : op_(op), ids_(ids), count_(op.values.dims[op.axis]) {
    const auto strides_of = [&](int64_t i) {
      return Axes<3>::Offsets{op.table.Stride(i), op.index.buffer.Stride(i), op.values.Stride(i)};
    };
    Axes<3> inner;
    for (int64_t i = 0; i < op.values.rank; ++i) {
      if (i != op.axis) (i < op.axis ? planes_ : inner).Append(op.values.dims[i], strides_of(i));
    }
    if (inner.Innermost().strides == Axes<3>::Offsets{1, 1, 1}) {
      columns_ = inner.PopInnermost().size;
    }
    while (inner.count() > 1) {
      const auto axis = inner.PopInnermost();
      planes_.Append(axis.size, axis.strides);
    }
    lines_ = planes_.PopInnermost();
    strides_ = strides_of(op.axis);
    const int64_t fitting = kTileBytes / (std::max<int64_t>(op.bound, 1) * cell_bytes);
    tile_columns_ =
        std::min(columns_, std::max(fitting / kFewestTileColumns, int64_t{2}) * kFewestTileColumns);
  }

  // Narrows the tiles until there are `wanted` of them, if that can be done.
  void MakeTiles(int64_t wanted) {
    while (tiles() < wanted && tile_columns_ > kFewestTileColumns) {
      tile_columns_ = CeilDiv(tile_columns_, 2 * kFewestTileColumns) * kFewestTileColumns;
    }
  }

  int64_t tiles() const { return planes_.count() * lines_.size * CeilDiv(columns_, tile_columns_); }
  int64_t tile_cells() const { return op_.bound * tile_columns_; }
  bool visits_densely() const { return op_.bound <= kMostStagedCellsPerVisit * count_; }
  // Rows of a tile with a power-of-two stride would compete for the same few cache sets.
  bool gains_from_packing(int64_t cell_bytes) const {
    return strides_[0] > tile_columns_ && op_.bound * strides_[0] * cell_bytes > kTileBytes &&
           visits_densely() && tile_cells() * cell_bytes <= kMostStagedBytes;
  }

  // Whether the tiles make up the whole table, which they do unless the index crops it.
  bool covers_table() const { return op_.values.size() / count_ == op_.table.size() / op_.bound; }

  struct Options {
    int64_t slices = 1;  // Each tile is cut into this many along the indexed axis.
    int64_t staging_bytes = 0;
    const char* initial = nullptr;  // ElementBox explains it.
    bool stream = false, pads = false;
    Reduction reduction = Reduction::kSum;
  };

  bool Run(const Workers& workers, bool (*kernel)(const ElementBox&), Options options) const {
    const int64_t slice_count = CeilDiv(count_, options.slices);
    const int64_t across = CeilDiv(columns_, tile_columns_), down = CeilDiv(count_, slice_count);
    const int64_t visit_bytes = 2 * op_.table.element_bytes() + sizeof(int32_t);
    std::atomic<bool> all_valid = true;
    const auto run_range = [&](int64_t unit, int64_t end) {
      const Scratch<> staging(options.staging_bytes);
      while (unit < end) {
        const int64_t plane = unit / (across * down), part = unit % (across * down);
        ElementBox box = BoxAt(plane, part % down * slice_count, part / down * tile_columns_);
        box.count = std::min(box.count, slice_count);
        box.lines = across * down == 1 ? std::min(box.lines, end - unit) : 1;
        box.staging = staging.get();
        if (options.initial) box.initial = options.initial + (box.table - op_.table.data);
        box.stream = options.stream;
        box.pads = options.pads;
        box.reduction = options.reduction;
        if (!kernel(box)) all_valid = false;
        unit += box.lines;
      }
    };
    ParallelFor(workers, tiles() * down, GrainFor(slice_count * tile_columns_ * visit_bytes),
                run_range);
    return all_valid;
  }

 private:
  // The largest box of one tile's width that starts here.
  ElementBox BoxAt(int64_t plane, int64_t k, int64_t column) const {
    const int64_t line = plane % lines_.size, size = op_.table.element_bytes();
    Axes<3>::Offsets at = planes_.At(plane / lines_.size);
    for (size_t i = 0; i < at.size(); ++i) at[i] += line * lines_.strides[i] + column;
    const auto strides = [](const Axes<3>::Offsets& of) {
      return ElementBox::Strides{.table = of[0], .ids = of[1], .values = of[2]};
    };
    return {.dtype = op_.table.dtype,
            .table = op_.table.data + at[0] * size,
            .ids = ids_ + (at[1] + k * strides_[1]),
            .values = op_.values.data + (at[2] + k * strides_[2]) * size,
            .bound = op_.bound,
            .lines = lines_.size - line,
            .count = count_ - k,
            .columns = std::min(tile_columns_, columns_ - column),
            .line_strides = strides(lines_.strides),
            .strides = strides(strides_),
            .staging = nullptr,
            .initial = nullptr,
            .stream = false};
  }

  const GatherArgs& op_;
  Ids ids_;
  int64_t count_, columns_ = 1, tile_columns_;
  Axes<3> planes_;
  Axes<3>::Axis lines_;
  Axes<3>::Offsets strides_;
};

// Enough tasks to balance the threads, if there is that much work.
int64_t WantedTasks(const Workers& workers, const Buffer& values) {
  return std::clamp<int64_t>(3 * values.bytes() / kChunkBytes, 1, 4 * workers.threads());
}

// Treats the table as one column and each value as a row. This takes any scatter at all.
bool ScatterAsRows(const Workers& workers, const GatherArgs& op, Ids ids) {
  const Buffer& index = op.index.buffer;
  Axes<2> axes;
  for (int64_t i = 0; i < op.values.rank; ++i) {
    axes.Append(op.values.dims[i], {i == op.axis ? 0 : op.table.Stride(i), index.Stride(i)});
  }
  const auto run = axes.Innermost();
  const int64_t count = op.values.size(), id_stride = op.table.Stride(op.axis);
  const Scratch<int64_t> cells(count);
  ParallelFor(workers, count, GrainFor(2 * sizeof(int64_t)), [&](int64_t k, int64_t end) {
    while (k < end) {
      const auto at = axes.At(k);
      const int64_t length = std::min(run.size - k % run.size, end - k);
      for (int64_t i = 0; i < length; ++i, ++k) {
        const int64_t id = ids[at[1] + i * run.strides[1]];
        cells[k] = InRange(id, op.bound) ? at[0] + i * run.strides[0] + id * id_stride : -1;
      }
    }
  });
  return AddToRows(workers, {.table = op.table,
                             .initial = op.initial,
                             .to = {.ids = {.data = cells.get(), .wide = true},
                                    .groups = 1,
                                    .count = count,
                                    .bound = op.table.size()},
                             .terms = {.dtype = op.table.dtype, .rows = op.values.data, .width = 1},
                             .rows_per_group = count});
}

bool ScatterInto(const Workers& workers, const GatherArgs& op, Ids ids) {
  const Dtype dtype = op.table.dtype;
  const bool sums = op.reduction == Reduction::kSum;
  const bool orders = op.reduction == Reduction::kMax || op.reduction == Reduction::kMin;
  // With an id for each row, as in a column, there is no need to walk elements.
  const int64_t count = op.index.buffer.size(), width = op.table.Count(op.axis + 1, op.table.rank);
  if (count == op.values.dims[op.axis] && op.values.size() == count * width &&
      op.table.size() == op.bound * width && op.values.Count(0, op.axis) == 1 &&
      op.bound <= INT32_MAX && IsFloat(dtype) && !IsHalf(dtype) &&
      (sums || (orders && op.includes_self))) {
    Initialize(workers, op.table, op.initial);
    return ReducePairs(workers,
                       {.dtype = dtype,
                        .reduction = op.reduction,
                        .table = op.table.data,
                        .rows = op.values.data,
                        .stride = width,
                        .columns = width},
                       {.ids = ids, .count = count, .bound = op.bound});
  }
  const int64_t cell_bytes = SizeOf(sums ? Widened(dtype) : dtype);
  Walk walk(op, ids, cell_bytes);
  const int64_t wanted = WantedTasks(workers, op.values);
  walk.MakeTiles(wanted);
  if (sums &&
      (op.table_broadcasts || IsComplex(dtype) || (IsHalf(dtype) && !walk.visits_densely()) ||
       kSortSlowdown * walk.tiles() < std::min(wanted, workers.threads()))) {
    return ScatterAsRows(workers, op, ids);
  }

  const bool stages = (sums && IsHalf(dtype)) || walk.gains_from_packing(cell_bytes);
  const bool in_place = op.initial && op.initial->data == op.table.data;
  Walk::Options options;
  if (stages) options.staging_bytes = walk.tile_cells() * cell_bytes;
  if (stages && !in_place && walk.covers_table()) {
    // Packing straight from the initial value saves a pass over the table.
    PrepareResult(op.table);
    options.initial = op.initial ? op.initial->data : nullptr;
  } else {
    Initialize(workers, op.table, op.initial);
    options.initial = op.table.data;
  }
  if (sums) return walk.Run(workers, ActiveKernels().scatter_add, options);
  if (!op.includes_self) {
    options.reduction = Reduction::kLast;
    walk.Run(workers, ActiveKernels().scatter, options);
    options.initial = op.table.data;
  }
  options.reduction = op.reduction;
  return walk.Run(workers, ActiveKernels().scatter, options);
}

void WriteElements(const Workers& workers, const GatherArgs& op) {
  const Index index(op.index);
  if (op.values.size() == 0 || op.bound == 0) {
    Initialize(workers, op.table, op.initial);
    if (op.values.size() != 0) index.Check();
  } else if (!ScatterInto(workers, op, index.ids())) {
    index.Check(workers);
  }
}

}  // namespace

void Gather(const HostCall& call) {
  const GatherArgs op = GatherArgs::OfGather(call);
  const Index index(op.index);
  if (op.values.size() == 0) return;
  if (op.bound == 0) {
    FillZero(call.workers(), op.values.data, op.values.bytes());
    return index.Check();
  }
  const int64_t size = op.table.element_bytes();
  const Walk walk(op, index.ids(), size);
  Walk::Options options;
  options.slices = CeilDiv(WantedTasks(call.workers(), op.values), walk.tiles());
  if (walk.gains_from_packing(size)) options.staging_bytes = walk.tile_cells() * size;
  options.initial = op.table.data;
  options.stream = PrepareResult(op.values);
  options.pads = index.pads();
  if (!walk.Run(call.workers(), ActiveKernels().gather, options)) index.Check(call.workers());
}

void ScatterAdd(const HostCall& call) {
  WriteElements(call.workers(), GatherArgs::OfScatterAdd(call));
}

void Scatter(const HostCall& call) { WriteElements(call.workers(), GatherArgs::OfScatter(call)); }

}  // namespace jax_aclnn::cpu
