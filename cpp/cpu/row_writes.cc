#include "cpu/row_writes.h"

#include <atomic>
#include <cstring>

#include "cpu/pairs.h"
#include "cpu/repeats.h"
#include "cpu/simd.h"
#include "host/memory.h"

namespace jax_aclnn {
namespace {

// Threads that share rows by columns need this much of each row to keep memory efficient.
constexpr int64_t kFewestTileBytes = 1 << 10;
// A half table is widened whole only if it has at most this many rows for each id.
constexpr int64_t kMostStagedRowsPerId = 2;
// What the direct path spends on an id, in the units of kSegmentKeyCost.
constexpr int64_t kDirectIdCost = 16;
// Wider rows that several terms share gain more from a sort, which fills the table as it goes.
constexpr int64_t kMostSharedDirectBytes = 256;
// This much of a table is initialised at a time, and is still in the cache when it is written.
constexpr int64_t kFillBytes = 128 << 10;
// With more rows than this for each id, most are never written, and may as well bypass the cache.
constexpr int64_t kMostFilledRowsPerId = 4;
// Filling rows in order is this many times as fast as reading them at random.
constexpr int64_t kFillSpeedup = 2;

int64_t TermBytes(const RowWrite& write) { return write.terms.width * SizeOf(write.terms.dtype); }
int64_t CellBytes(const RowWrite& write) { return write.table.element_bytes(); }
int64_t TableRowBytes(const RowWrite& write) { return write.terms.width * CellBytes(write); }

char* TableOfGroup(const RowWrite& write, int64_t group) {
  return write.table.data + group * write.to.bound * TableRowBytes(write);
}

Terms TermsOfGroup(const RowWrite& write, int64_t group) {
  return jax_aclnn::TermsOfGroup(write.terms, group, write.to.count, write.rows_per_group);
}

// Into how many tiles of columns the direct path cuts each group, for threads that have no group.
int64_t DirectTiles(const Workers& workers, const RowWrite& write) {
  const int64_t most = std::min(TermBytes(write) / kFewestTileBytes,
                                write.to.count * TermBytes(write) / kChunkBytes);
  return std::max<int64_t>(std::min(most, workers.threads() / write.to.groups), 1);
}

// Compares the time for an id of every group. Neither estimate rises with the number of threads,
// so the lesser does not.
bool DirectIsFaster(const Workers& workers, const RowWrite& write, int64_t tiles) {
  const int64_t groups = write.to.groups, sorted = groups * (kSegmentKeyCost + TermBytes(write));
  const int64_t sorting_threads =
      std::clamp<int64_t>(write.to.count * sorted / (4 * kChunkBytes), 1, workers.threads());
  return CeilDiv(groups, workers.threads()) * (kDirectIdCost + TermBytes(write) / tiles) <=
         sorted / sorting_threads;
}

bool CanAddDirectly(const RowWrite& write) {
  const Destinations& to = write.to;
  const bool has_sources = write.terms.sources.data;
  if (write.terms.positions || to.sources.data || !to.windows.empty() || to.bound > INT32_MAX ||
      (has_sources && write.rows_per_group > INT32_MAX))
    return false;
  if ((has_sources || write.terms.repeat > 1) && TermBytes(write) > kMostSharedDirectBytes)
    return false;
  return !IsHalf(write.table.dtype) ||
         (to.bound <= kMostStagedRowsPerId * to.count &&
          to.bound * TableRowBytes(write) <= 4 * kChunkBytes + 16 * to.count);
}

bool IsInPlace(const RowWrite& write) {
  return write.initial && write.initial->data == write.table.data;
}

void InitializeBytes(const RowWrite& write, int64_t offset, int64_t bytes) {
  char* const to = write.table.data + offset;
  write.initial ? std::memcpy(to, write.initial->data + offset, bytes) : std::memset(to, 0, bytes);
}

// Whether most rows are written, so that each is best initialised just before that.
bool FillsAsItGoes(const RowWrite& write) {
  return !IsInPlace(write) && write.to.bound <= kMostFilledRowsPerId * write.to.count;
}

// Initialises the tables, and calls body(group) for each. Returns whether all returned true.
template <typename Body>
bool WriteDirectly(const Workers& workers, const RowWrite& write, const Body& body) {
  const int64_t group_bytes = write.to.bound * TableRowBytes(write);
  const bool fills = FillsAsItGoes(write) && write.to.groups >= workers.threads();
  fills ? void(PrepareResult(write.table)) : Initialize(workers, write.table, write.initial);
  const int64_t block = CeilDiv(kFillBytes, group_bytes);
  std::atomic<bool> all_valid = true;
  ParallelFor(workers, write.to.groups,
              GrainFor(write.to.count * (kDirectIdCost + 2 * TermBytes(write))),
              [&](int64_t group, int64_t end) {
                for (int64_t filled = group; group < end; ++group) {
                  if (fills && group == filled) {
                    filled = std::min(group + block, end);
                    InitializeBytes(write, group * group_bytes, (filled - group) * group_bytes);
                  }
                  if (!body(group)) all_valid = false;
                }
              });
  return all_valid;
}

// Adds each term as it comes. Threads share the columns if there are tiles, and else the rows.
bool AddGroupDirectly(const Workers& workers, const RowWrite& write, int64_t group, int64_t tiles) {
  const Kernels& kernels = ActiveKernels();
  const Dtype dtype = write.table.dtype;
  const int64_t width = write.terms.width, staged = IsHalf(dtype) ? write.to.bound * width : 0;
  const int64_t line = kCacheLineBytes / SizeOf(dtype), tile = CeilDiv(width, tiles * line) * line;
  const Scratch<float> staging(staged);
  char* const table = TableOfGroup(write, group);
  if (staged) kernels.widen(dtype, staging.get(), table, staged);
  char* const sums = staged ? reinterpret_cast<char*>(staging.get()) : table;
  const Terms terms = TermsOfGroup(write, group);
  const bool shares_rows = tiles == 1 && write.to.groups < workers.threads();
  std::atomic<bool> all_valid = true;
  ParallelForEach(workers, CeilDiv(width, tile), [&](int64_t i) {
    const RowPairs job = {.dtype = terms.dtype,
                          .table = sums + i * tile * SizeOf(Widened(dtype)),
                          .rows = terms.rows + i * tile * SizeOf(terms.dtype),
                          .stride = width,
                          .columns = std::min(tile, width - i * tile),
                          .scales = terms.scales,
                          .scales_rows = terms.scales_rows};
    const PairIds pairs = {.ids = write.to.OfGroup(group),
                           .count = write.to.count,
                           .bound = write.to.bound,
                           .sources = terms.sources,
                           .source_bound = write.rows_per_group,
                           .repeat = terms.repeat};
    if (!ReducePairs(shares_rows ? workers : CallingThread(), job, pairs)) all_valid = false;
  });
  if (staged) kernels.narrow(dtype, table, staging.get(), staged);
  return all_valid;
}

// A reducer whose result is a table. Where it pays, each task initialises its own rows as it goes.
class TableReducer : public Reducer {
 public:
  bool Run(const Workers& workers) {
    if (traits.row_cost == 0) {
      Initialize(workers, write_.table, write_.initial);
    } else {
      PrepareResult(write_.table);
    }
    return ReduceSegments(workers, write_.to, *this);
  }

 protected:
  TableReducer(const RowWrite& write, bool fills, int64_t column_step, bool needs_sorting)
      : Reducer({.width = write.terms.width,
                 .key_cost = TermBytes(write),
                 .row_cost = fills ? TableRowBytes(write) / kFillSpeedup + 1 : 0,
                 .column_step = column_step,
                 .needs_sorting = needs_sorting}),
        write_(write) {}
  ~TableReducer() = default;

  // The rows have their initial values.
  virtual void Write(const Segments& segments) const = 0;

  void Reduce(const Segments& segments) override {
    if (traits.row_cost > 0) Fill(segments);
    Write(segments);
  }

  const RowWrite& write_;

 private:
  void Fill(const Segments& block) const {
    const int64_t first_row = block.group * write_.to.bound + block.first_row;
    InitializeBytes(write_,
                    first_row * TableRowBytes(write_) + block.first_column * CellBytes(write_),
                    (block.end_row - block.first_row) * block.columns * CellBytes(write_));
  }
};

// Whether the result is a large gradient, mostly of zeros, that can be written in one stream.
bool Streams(const RowWrite& write) {
  return !write.initial && !FillsAsItGoes(write) && IsWorthStreaming(write.table.bytes()) &&
         IsFloat(write.table.dtype) && !write.terms.positions &&
         (reinterpret_cast<uintptr_t>(write.table.data) | TableRowBytes(write)) % kCacheLineBytes ==
             0;
}

class SumReducer final : public TableReducer {
 public:
  explicit SumReducer(const RowWrite& write)
      : TableReducer(write, FillsAsItGoes(write) || Streams(write),
                     kCacheLineBytes / CellBytes(write), /*needs_sorting=*/Streams(write)) {}

 private:
  void Reduce(const Segments& segments) override {
    if (!Streams(write_) || segments.columns < traits.width) return TableReducer::Reduce(segments);
    char* const table = TableOfGroup(write_, segments.group);
    ActiveKernels().zero_unnamed_rows(table, TableRowBytes(write_), segments.first_row,
                                      segments.end_row, segments.keys);
    MergeAndFinish(Repeats(segments), {.terms = TermsOfGroup(write_, segments.group),
                                       .out_dtype = write_.table.dtype,
                                       .out = table,
                                       .streams_by_id = true});
  }

  void Write(const Segments& segments) const override {
    const int64_t bytes = (segments.end_row - segments.first_row) * TableRowBytes(write_);
    const KeyedAdd job = {.dtype = write_.table.dtype,
                          .table = TableOfGroup(write_, segments.group),
                          .keys = segments.keys,
                          .terms = TermsOfGroup(write_, segments.group),
                          .first_column = segments.first_column,
                          .columns = segments.columns,
                          .is_cached = traits.row_cost > 0 && bytes <= kCachedTableBytes};
    IsHalf(job.dtype) ? AddToHalves(segments, job) : ActiveKernels().add_keyed(job);
  }

  // A half type is rounded once, so a row that has several terms is widened while it gains them.
  static void AddToHalves(const Segments& segments, KeyedAdd job) {
    const Kernels& kernels = ActiveKernels();
    const Repeats repeats(segments, /*all_repeat=*/job.terms.positions);
    const int64_t width = job.terms.width, count = repeats.repeated.count;
    const Scratch<float> sums(count * width);
    const auto cells = [&](int64_t i) {
      return job.table + (repeats.repeated.id(i) * width + job.first_column) * SizeOf(job.dtype);
    };
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(cells(std::min(i + 8, count - 1)));
      kernels.widen(job.dtype, &sums[i * width + job.first_column], cells(i), job.columns);
    }
    repeats.AddTerms(reinterpret_cast<char*>(sums.get()), job.terms, job.first_column, job.columns);
    for (int64_t i = 0; i < count; ++i) {
      kernels.narrow(job.dtype, cells(i), &sums[i * width + job.first_column], job.columns);
    }
    job.keys = repeats.singles;
    kernels.add_keyed(job);
  }
};

class LastReducer final : public TableReducer {
 public:
  explicit LastReducer(const RowWrite& write)
      : TableReducer(write, FillsAsItGoes(write), /*column_step=*/0, /*needs_sorting=*/false) {}

 private:
  void Write(const Segments& segments) const override {
    ActiveKernels().put_keyed({.table = TableOfGroup(write_, segments.group),
                               .rows = TermsOfGroup(write_, segments.group).rows,
                               .row_bytes = TermBytes(write_),
                               .keys = segments.keys});
  }
};

}  // namespace

Terms TermsOfGroup(Terms terms, int64_t group, int64_t count, int64_t rows_per_group) {
  const int64_t cells = group * rows_per_group * terms.width;
  terms.rows += cells * SizeOf(terms.dtype);
  if (terms.positions) terms.positions += cells;
  if (terms.sources.data) terms.sources = terms.sources + group * count;
  const int64_t scales = terms.scales_rows ? rows_per_group : count;
  if (terms.scales) terms.scales += group * scales * SizeOf(Widened(terms.dtype));
  return terms;
}

bool AddToRows(const Workers& workers, RowWrite write) {
  // The table as one axis of real numbers.
  const int64_t parts = IsComplex(write.table.dtype) ? 2 : 1, cells = write.table.size() * parts;
  write.table = {
      .data = write.table.data, .dtype = PartOf(write.table.dtype), .dims = &cells, .rank = 1};
  write.terms.dtype = PartOf(write.terms.dtype);
  write.terms.width *= parts;

  const int64_t tiles = DirectTiles(workers, write);
  if (!CanAddDirectly(write) || Streams(write) || !DirectIsFaster(workers, write, tiles))
    return SumReducer(write).Run(workers);
  return WriteDirectly(workers, write, [&](int64_t group) {
    return AddGroupDirectly(workers, write, group, tiles);
  });
}

bool CopyToRows(const Workers& workers, const RowWrite& write) {
  if (!DirectIsFaster(workers, write, /*tiles=*/1)) return LastReducer(write).Run(workers);
  return WriteDirectly(workers, write, [&](int64_t group) {
    return ActiveKernels().put_rows({.table = TableOfGroup(write, group),
                                     .rows = TermsOfGroup(write, group).rows,
                                     .bound = write.to.bound,
                                     .row_bytes = TermBytes(write),
                                     .ids = write.to.OfGroup(group),
                                     .count = write.to.count});
  });
}

}  // namespace jax_aclnn
