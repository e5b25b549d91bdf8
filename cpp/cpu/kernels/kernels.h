// The kernels: single-threaded loops over pointers and sizes, built once per SIMD level.
//
// Strides count elements unless their name says bytes. A kernel that returns bool skips any id
// outside [0, bound), and returns false if it met one. `stream` asks for stores that bypass the
// cache. Every level gives the same bits.
#pragma once

#include <cstdint>

#include "ffi/dtype.h"
#include "ops/bag_mode.h"
#include "ops/ids.h"

namespace jax_aclnn {

constexpr int64_t kCacheLineBytes = 64;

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
  bool stream;  // The values of a gather.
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
  Ids sources = {};              // k itself if null.
  const char* scales = nullptr;  // In the widened dtype; 1 if null.
  // If not null, shaped like `rows`: term k keeps only the columns that hold k % list_length.
  const int32_t* positions = nullptr;
  int64_t list_length = 0;
};

// table[ids[k]] += terms[k] in order of k, for plain terms and a table of their widened dtype.
struct RowAdd {
  char* table;
  Ids ids;
  Terms terms;
  int64_t count, bound, first_column, columns;
};

// Ascending keys (id << shift | k), with every id in range. No id's keys lie partly outside.
struct Keys {
  const uint64_t* data;
  int64_t count;
  int shift;
};

// The same sums as RowAdd, each finished and rounded before the next begins.
struct SortedAdd {
  Dtype dtype;  // That of the terms, or a half type that widens to it.
  char* table;
  bool merge_first;  // Add the terms to zero, and then their sum to the row.
  Keys keys;
  Terms terms;
  int64_t first_column, columns;
  char* scratch;  // For `columns` widened elements, if the terms have positions.
};

enum class Rule { kMerge, kAdagrad, kRowwiseAdagrad, kAdam };

// Sums each id's terms, advances that id's state and appends its step to `steps`: a row, or for
// kRowwiseAdagrad one factor of the sum. All but the terms are in the widened dtype.
struct RowStep {
  Rule rule;
  Keys keys;
  Terms terms;
  const char* settings;  // Rate, epsilon, 1 - beta1 and 1 - beta2.
  char* squares;
  char* means;
  char* steps;
  char* scratch;  // For one row.
};

struct BagRun {
  struct Bag {
    int64_t list_begin, begin, end;  // Positions in `ids`.
  };
  Dtype dtype;
  BagMode mode;
  const char* table;
  int64_t bound, width, padding;
  Ids ids;
  int64_t id_count;
  const Bag* bags;
  int64_t bag_count;
  char* pooled;              // A row for each of `bags`.
  const char* weights;       // As in ops/bags.h.
  const int32_t* positions;  // A row for each of `bags`.
  char* scratch;             // For one widened row.
};

struct Kernels {
  void (*fill_zero)(char* to, int64_t bytes, bool stream);
  void (*copy_rows)(const RowCopy&);
  void (*widen)(Dtype half, float* to, const char* from, int64_t count);
  void (*narrow)(Dtype half, char* to, const float* from, int64_t count);
  bool (*take_rows)(const RowTake&);
  bool (*gather)(const ElementBox&);
  bool (*scatter_add)(const ElementBox&);  // Not for complex dtypes, like the other sums.
  void (*lerp)(const LerpBox&);
  bool (*add_rows)(const RowAdd&);
  void (*add_sorted)(const SortedAdd&);
  void (*step_rows)(const RowStep&);
  bool (*pool)(const BagRun&);
  // dots[k] = table[ids[k]] . pooled[bag of k], widened. Skipped ids keep their old value.
  bool (*bag_dots)(const BagRun&, char* dots);
};

extern const Kernels kBaselineKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace jax_aclnn
