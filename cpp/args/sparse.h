// The operands of the handlers that take a sparse gradient, checked.
//
// The attribute "axis" counts leading group axes G, which every buffer has. An array in
// first-position layout is [G, count, *row], and holds each id's row at the first position where
// that id occurs, and zeros at every other.
#pragma once

#include "args/common.h"
#include "core/rules.h"

namespace jax_aclnn {

// TERMS: ids [G, count], rows [G, m, *row], sources? and scales? [G, count], and factor? [G].
// Row r of the gradient is factor * (the sum, in order of k and from zero, of scales[k] *
// rows[sources[k]] over the k with ids[k] == r). Ids outside [0, bound) are padding, whose terms
// are never read. It is rounded as the attribute "precision" says.
//
// tables? [n, 3], of int64 or int32, may say for one group that the ids lie table by table. Each
// entry has a number of ids, and the first row and the number of rows of the table that they name.
struct GradientArgs {
  explicit GradientArgs(const Call& call);

  // Whether `buffer` is [G, length, *row].
  bool HasRows(const Buffer& buffer, int64_t length) const;
  // Whether `buffer` is [G], in the widened dtype.
  bool IsSetting(const Buffer& buffer) const;

  IndexArg index;
  Buffer rows;
  std::optional<Buffer> sources, scales, factor, tables;
  Precision precision;
  Dtype real;  // The widened dtype of the rows.
  int64_t axis, groups, count, bound, width;
  int64_t source_rows;  // m
  int64_t repeat;       // Without sources, each row serves this many ids in turn.
};

// An array that a handler changes. The two may be the same memory.
struct Updated {
  Buffer before, after;
};

// TERMS -> merged firsts?. `merged` is in first-position layout. `firsts` has each id at its first
// position, and `bound` at every other.
struct SparseMergeArgs {
  explicit SparseMergeArgs(const Call& call);

  GradientArgs gradient;
  Buffer merged;
  std::optional<Buffer> firsts;
};

// table TERMS -> table [G, bound, *row], plus the gradient.
struct SparseAddArgs {
  explicit SparseAddArgs(const Call& call);

  GradientArgs gradient;
  Updated table;
};

// TERMS settings... decay? states... table? -> steps? table? states..., where the attribute "rule"
// picks the settings and states from core/rules.h. A step is the rule's, less decay times the row
// of the table, rounded as the attribute "step_precision" says. `steps` is in first-position
// layout. The table gains the steps.
struct SparseStepArgs {
  explicit SparseStepArgs(const Call& call);

  GradientArgs gradient;
  const RuleInfo& rule;
  Precision precision;
  Buffer settings[kMostSettings] = {};
  Updated states[kMostStates] = {};
  std::optional<Buffer> decay, old_table, new_table, steps;
};

}  // namespace jax_aclnn
