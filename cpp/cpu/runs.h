// Lists the rows of many short sums, for the kernel that adds them up.
//
// Bags, features and edges differ only in how they name rows. Once those are checked and listed,
// one kernel serves them all, and its loop has nothing to test.
#pragma once

#include <vector>

#include "cpu/simd.h"

namespace jax_aclnn {

// The kernel is given about this many rows at a time. Their lists then stay in the cache, and
// fetching ahead seldom starts afresh.
constexpr int64_t kListedRows = 2 << 10;

template <typename Real>
struct RunLists {
  // Makes room for these many rows and runs.
  void Reserve(int64_t row_count, int64_t runs) {
    const auto grow = [](auto& list, size_t size) { list.resize(std::max(list.size(), size)); };
    grow(rows, row_count + kMostRunRowsAhead);
    grow(weights, row_count);
    grow(ends, runs);
    grow(divisors, runs);
  }

  // Sums the first `runs` runs into the job's pooled rows, from row `first` on.
  void Sum(RunSums job, int64_t first, int64_t runs, bool weighs, bool divides) const {
    job.rows = rows.data();
    job.ends = ends.data();
    job.runs = runs;
    if (weighs) job.weights = reinterpret_cast<const char*>(weights.data());
    if (divides) job.divisors = reinterpret_cast<const char*>(divisors.data());
    job.pooled += first * job.pooled_stride_bytes;
    ActiveKernels().sum_runs(job);
  }

  std::vector<int64_t> rows, ends;
  std::vector<Real> weights, divisors;
};

// Calls body with a zero of the type that arithmetic on `dtype` is done in.
template <typename Body>
auto WithReal(Dtype dtype, const Body& body) {
  return dtype == Dtype::kFloat64 ? body(0.0) : body(0.0f);
}

}  // namespace jax_aclnn
