// Reduces rows into a table as they come, with no sort.
//
// The ids are checked and listed a block at a time, so that the kernel's loop has nothing to test.
// Each cell still meets its rows in order, however the threads divide the work.
#pragma once

#include "cpu/kernels/kernels.h"
#include "host/parallel.h"

namespace jax_aclnn {

// The kernel is given this many pairs at a time, whose lists stay in the first-level cache.
constexpr int64_t kListedPairs = 1 << 10;

// Pair k is row ids[k] of the table, and row sources[k] of the others, or k / repeat if there are
// no sources. Both bounds must fit int32.
struct PairIds {
  Ids ids;
  int64_t count, bound;
  Ids sources = {};
  int64_t source_bound = 0, repeat = 1;
};

// Completes `job` with lists, and runs it. Skips pairs that are out of range, and returns false if
// there was one.
bool ReducePairs(const Workers& workers, RowPairs job, const PairIds& pairs);

}  // namespace jax_aclnn
