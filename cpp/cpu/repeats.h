// Merges the terms of one task without sorting them.
//
// In a large table most ids occur once, and such an id's term is its whole sum. So only the ids
// that repeat get a row of sums, and those rows are few enough to stay in the cache.
#pragma once

#include "cpu/segments.h"
#include "host/memory.h"

namespace jax_aclnn {

// A task's keys, told apart. In `singles` and `repeated`, each id has its first position.
class Repeats {
 public:
  // With `all_repeat`, no id counts as single.
  explicit Repeats(const Segments& segments, bool all_repeat = false);

  // Adds the terms of each repeated id, in order, to its row of `sums`, which is widened.
  void AddTerms(char* sums, const Terms& all, int64_t first_column, int64_t columns) const;

  Keys singles, repeated;
  Keys terms;  // Every position of the repeated ids, each with its id's place in `repeated`.

 private:
  Scratch<uint64_t> lists_;
};

// Finishes every row that the task names. The job's keys, sums and scratch are set here.
void MergeAndFinish(const Repeats& repeats, RowFinish job);

}  // namespace jax_aclnn
