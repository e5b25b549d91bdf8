// The kernels: single-threaded loops over pointers and sizes, built once per SIMD level.
//
// Strides count elements unless their name says bytes. A kernel that returns bool skips any id
// outside [0, bound), and returns false if it met one. `stream` asks for stores that bypass the
// cache. Every level gives the same bits, except in the scores of top_k.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/enums.h"
#include "core/rules.h"
#include "host/ids.h"

namespace jax_aclnn {

constexpr int64_t kCacheLineBytes = 64;

// A table this small stays in the second-level cache, and prefetching from it would only cost.
constexpr int64_t kCachedTableBytes = 512 << 10;

struct RowCopy {
  char* to;
  const char* from;
  int64_t rows, row_bytes, to_stride_bytes, from_stride_bytes;
  bool stream;
};

// to[k] = table[ids[k]], or zeros.
struct RowTake {
  char* to;
  const char* table;
  Ids ids;
  bool pads = false;  // Ids of -1 are common, and need not be reported.
  int64_t count, bound, row_bytes;
  bool stream;
};

// Pairs values[line, k, column] with table[line, ids[line, k, column], column]. Neighbouring
// columns are neighbours in memory.
struct ElementBox {
  struct Strides {
    int64_t table, ids, values;
  };
  Dtype dtype;
  char* table;
  Ids ids;
  char* values;
  int64_t bound, lines, count, columns;
  Strides line_strides, strides;
  // If not null, room for bound x columns widened elements. The kernel then works on a packed copy
  // of each line's table. Sums of half types need it.
  char* staging;
  // What each line's table holds at first: memory laid out like `table`, or null for zeros. Without
  // `staging` it must be `table`.
  const char* initial;
  bool stream;        // This applies to the values of a gather.
  bool pads = false;  // RowTake explains it.
  Reduction reduction = Reduction::kSum;
};

struct LerpBox {
  struct Operand {
    const char* data;
    int64_t row_stride;
    bool varies;  // Along a row; otherwise one value serves the whole row.
  };
  Dtype dtype, weight_dtype;
  char* result;
  Operand start, end, weight;
  int64_t rows, columns;
  bool stream;
};

// Term k is scales[k] * rows[sources[k]]. Sources must be in range.
struct Terms {
  Dtype dtype;
  const char* rows;
  int64_t width;
  Ids sources = {};              // k / repeat if null.
  const char* scales = nullptr;  // They are widened. Null stands for ones.
  // If not null, shaped like `rows`: term k keeps only the columns that hold k % list_length.
  const int32_t* positions = nullptr;
  int64_t list_length = 0;
  int64_t repeat = 1;        // Times any k, it must fit 64 bits.
  bool scales_rows = false;  // Term k takes scales[sources[k]] instead.
};

// For each i in order, reduces the term scales[positions[i]] * rows[sources[i]] into table[ids[i]].
// All three are in range. A row has `heads` parts of `columns` each, and a scale for each part.
struct RowPairs {
  Dtype dtype;                            // `rows` has it. All else is widened.
  Reduction reduction = Reduction::kSum;  // Floats may also take a maximum or a minimum.
  char* table;
  const char* rows;
  int64_t stride, heads = 1, columns;
  const int32_t *ids = nullptr, *sources = nullptr, *positions = nullptr;
  int64_t count = 0;
  bool is_plain = false;  // There is one head, and sources[i] and positions[i] are i.
  bool fetches_table = false, fetches_rows = false;
  const char* scales = nullptr;  // 1 if null.
  bool scales_rows = false;      // Terms explains it.
  // For a maximum or a minimum, if not null: set for at least the rows of the table that get an
  // infinite term, and the count of the terms that tie for each cell.
  bool* is_named = nullptr;
  char* ties = nullptr;
  // For a sum or dots of widened rows: the KEYS of args/edges.h.
  const char *row_keys = nullptr, *table_keys = nullptr, *key_scales = nullptr;
  bool reversed = false;
  // If not null, the table is only read, and this gets each part's dot, laid out like the scales.
  char* dots = nullptr;
  char* scratch = nullptr;  // Dots with keys need room for twice `columns` elements.
};

// Each key has a position k in its low `shift` bits, and above those an id, in range, of `id_mask`.
// The keys of one id are in order of k.
struct Keys {
  [[gnu::always_inline]] int64_t id(int64_t i) const { return data[i] >> shift & id_mask; }
  [[gnu::always_inline]] int64_t position(int64_t i) const {
    return data[i] & ((uint64_t{1} << shift) - 1);
  }

  const uint64_t* data;
  int64_t count;
  int shift;
  uint64_t id_mask;
};

// table[ids[k]] = rows[k] in order of k.
struct RowPut {
  char* table;
  const char* rows;
  int64_t bound, row_bytes;
  Ids ids;
  int64_t count;
};

// The same result as RowPut.
struct KeyedPut {
  char* table;
  const char* rows;
  int64_t row_bytes;
  Keys keys;
};

// table[id] += terms[k] for each key. The table has the terms' dtype, or one of the two is the
// other widened. A half table is rounded after each term, and terms with positions need a widened
// one.
struct KeyedAdd {
  Dtype dtype;
  char* table;
  Keys keys;
  Terms terms;
  int64_t first_column, columns;
  bool is_cached;  // The rows that the keys name.
};

// A RowFinish works on about this many bytes of rows at a time.
constexpr int64_t kBatchBytes = 2 << 10;

// For each key, of which no two share an id: scales its merged row, lets a rule turn that into a
// step, and writes the outcome wherever it is wanted. Null leaves a part out. What has no dtype of
// its own here is in the terms' widened one.
struct RowFinish {
  Keys keys = {};
  Terms terms;
  char* sums = nullptr;  // A merged row for each key, to overwrite. If null, it is the key's term.
  char* scratch = nullptr;  // Twice the sum of kBatchBytes and one row.
  const char* factor = nullptr;
  Precision gradient_precision = Precision::kFull;

  int rule = -1;  // A position in `Rules`, if not negative.
  const char* settings[kMostSettings] = {};
  char* states[kMostStates] = {};
  const char* decay = nullptr;  // Times the row of `old_table`, is taken from the step.
  Precision step_precision = Precision::kFull;

  Dtype table_dtype = {};
  const char* old_table = nullptr;
  char* new_table = nullptr;  // The outcome is added to this. It is then `old_table` too.

  Dtype out_dtype = {};
  char* out = nullptr;  // Has a row for each position.
  // Or `out` is a table of whole cache lines, which is written past the cache.
  bool streams_by_id = false;
};

constexpr int64_t kMostRunRowsAhead = 72;

// Run r is the positions k from ends[r - 1], or 0, up to ends[r]. Its pooled row is the sum, in
// order and from zero, of weights[k] * table[rows[k]], over divisors[r].
struct RunSums {
  Dtype dtype;
  int bits = 0;  // If not 0, the table is quantized, and the pooled rows are float32.
  const char* table;
  int64_t row_bytes;
  bool is_cached;  // The table is, so that fetching ahead would only cost.
  // All in range. kMostRunRowsAhead more must follow the last run, of any value.
  const int64_t* rows = nullptr;
  const char *weights = nullptr, *divisors = nullptr;  // They are widened, or null for ones.
  const int64_t* ends = nullptr;
  int64_t runs = 0;
  char* pooled;
  int64_t pooled_stride_bytes;
  bool widens = false;     // The pooled rows of a half table are float32.
  bool continues = false;  // Each sum starts from its pooled row, which is widened.
};

// What RunSums gives, for bags of one length whose ids are in range, with no lists or fetching.
struct EvenBags {
  const float *table, *weights;  // Null for ones.
  const int32_t* ids;
  int64_t width, bags, length;
  float divisor;
  float* pooled;
};

struct BagRun {
  struct Bag {
    int64_t list_begin, begin, end;  // Positions in `ids`.
  };
  Dtype dtype;
  int bits;  // If not 0, the table is quantized, and `width` counts its bytes.
  BagMode mode;
  const char* table;
  int64_t bound, width, padding;
  Ids ids;
  int64_t id_count;
  const Bag* bags;
  int64_t bag_count;
  char* pooled;              // A row for each of `bags`.
  const char* weights;       // args/bag.h explains them.
  const int32_t* positions;  // A row for each of `bags`.
  char* scratch;             // It holds one widened row.
};

// Rows are scored in blocks of kScoredRows, and many queries are laid out in panels of kQueryPanel.
constexpr int64_t kScoredRows = 48, kQueryPanel = 16;

static constexpr int64_t PaddedWidth(int64_t width) { return (width + 15) / 16 * 16; }

// Calls offer(lists, query, row, score) for each row in [begin, end) whose score is not at or below
// the query's threshold. A query is offered its rows in rising order.
struct RowScores {
  Dtype dtype;
  int bits;  // If not 0, the table is quantized.
  const char* table;
  int64_t row_bytes, width, begin, end;
  const float* bias;  // That of row `begin` and those after it, or null.
  // In panels, [panel, width, kQueryPanel]. Otherwise [query, PaddedWidth(width)]. Padded by zeros.
  const float* queries;
  int64_t query_count;
  bool in_panels;
  bool reads_codes;         // Of 8 bits: the queries are too few to pay for decoding the rows.
  const float* thresholds;  // They cover whole panels. An offer may raise them.
  void (*offer)(void* lists, int64_t query, int64_t row, float score);
  void* lists;
  float* scratch;  // It holds a block of padded rows, and starts as zeros.
};

struct Kernels {
  void (*copy_rows)(const RowCopy&);
  void (*widen)(Dtype half, float* to, const char* from, int64_t count);
  void (*narrow)(Dtype half, char* to, const float* from, int64_t count);
  bool (*take_rows)(const RowTake&);
  bool (*put_rows)(const RowPut&);
  void (*put_keyed)(const KeyedPut&);
  // Streams zeros to the rows [first_row, end_row), of whole cache lines, that no sorted key names.
  void (*zero_unnamed_rows)(char* table, int64_t row_bytes, int64_t first_row, int64_t end_row,
                            const Keys&);
  bool (*gather)(const ElementBox&);
  bool (*scatter_add)(const ElementBox&);  // Not for complex dtypes, like the other sums.
  bool (*scatter)(const ElementBox&);      // By any other reduction. Its staging is not widened.
  // Of the ids in [first, first + rows). Each list needs room for `count`.
  int64_t (*count_ids_within)(const int32_t* ids, int64_t count, uint32_t first, uint32_t rows);
  int64_t (*list_ids_within)(const int32_t* ids, int64_t count, uint32_t first, uint32_t rows,
                             int32_t* kept_ids, int32_t* positions);
  void (*reduce_pairs)(const RowPairs&);
  void (*shifted_exp)(float* to, const float* logits, const float* shifts, int64_t count);
  void (*divide_or_zero)(float* to, const float* powers, const float* totals, int64_t count);
  void (*lerp)(const LerpBox&);
  void (*lerp_complex)(const LerpBox&);
  void (*add_keyed)(const KeyedAdd&);
  void (*finish_rows)(const RowFinish&);
  void (*sum_runs)(const RunSums&);
  void (*sum_even_bags)(const EvenBags&);
  bool (*select_from_bags)(const BagRun&);  // It serves kMax, kArgmax and kPick.
  // dots[k] = table[ids[k]] . pooled[bag of k], widened. Skipped ids keep their old value.
  bool (*bag_dots)(const BagRun&, char* dots);
  void (*score_rows)(const RowScores&);
  int64_t score_lanes;  // How many scores it computes with one instruction.
};

// Each fills in the kernels of its level, and must run only on a processor that has that level.
// The higher levels leave some of the baseline's in place.
// clang-format off
namespace baseline { void ListKernels(Kernels&); }
namespace avx2 { void ListKernels(Kernels&); }
namespace avx512 { void ListKernels(Kernels&); }
// clang-format on

}  // namespace jax_aclnn
