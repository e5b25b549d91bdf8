// Adds rows into a table in index order, on any number of threads. Every row-wise sum ends here.
#pragma once

#include <atomic>

#include "cpu/kernels/kernels.h"
#include "ffi/parallel.h"

namespace jax_aclnn {

// table[ids[k]] += terms[k] for each k below `count`.
struct RowSum {
  Dtype dtype;  // That of the terms, or a half type that widens to it.
  char* table;
  int64_t bound;
  Ids ids;
  int64_t count;
  Terms terms;
  // Sum the terms of a row before adding them to it, so that small ones are not rounded away.
  bool merge_first = false;
};

// Skips ids outside [0, bound), and returns false if there was one.
bool AddToRows(const Workers& workers, RowSum sum);

// Whether `tasks` jobs of one size are enough to keep the threads busy without dividing a job.
inline bool FillsThreads(const Workers& workers, int64_t tasks) {
  return tasks % workers.threads() == 0 || tasks >= 4 * workers.threads();
}

// Calls body(workers to use, group) for each independent group. Returns whether all returned true.
template <typename Body>
bool AllGroups(const Workers& workers, int64_t groups, int64_t group_bytes, const Body& body) {
  const bool across = FillsThreads(workers, groups);
  std::atomic<bool> all = true;
  ParallelFor(across ? workers : CallingThread(), groups, GrainFor(group_bytes),
              [&](int64_t begin, int64_t end) {
                for (int64_t group = begin; group < end; ++group) {
                  if (!body(across ? CallingThread() : workers, group)) all = false;
                }
              });
  return all;
}

}  // namespace jax_aclnn
