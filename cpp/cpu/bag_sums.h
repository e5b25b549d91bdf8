// Checks, weighs and sums bags of ids: those of embedding_bag, and a TableSet's features.
#pragma once

#include <span>

#include "cpu/runs.h"

namespace jax_aclnn {

struct BagInput {
  Ids ids;
  int64_t bound;
  int64_t padding = -1;           // An id to skip.
  bool wraps = false;             // Ids are taken modulo the bound.
  bool is_unsigned = false;       // That matters only if they wrap.
  const char* weights = nullptr;  // They are widened.
  Pooling pooling = Pooling::kSum;
  // If `held` is not negative, Sum()'s table has only that many rows, from `first_held` on.
  int64_t first_held = 0, held = -1;
};

// One thread's lists, which it keeps from one call to the next.
template <typename Real>
class BagSums {
 public:
  // Lists the rows that count, their weights, and the divisor of each bag. False if an id is bad.
  bool List(const BagInput& input, std::span<const BagRun::Bag> bags);

  // Lists and sums them into the job's pooled rows.
  bool Sum(const BagInput& input, std::span<const BagRun::Bag> bags, const RunSums& job);

  RunLists<Real> lists;

 private:
  bool ListIfAllCount(const BagInput& input, std::span<const BagRun::Bag> bags);
  bool ListEach(const BagInput& input, std::span<const BagRun::Bag> bags);
  void ListDivisors(const BagInput& input, int64_t bags);
  void KeepHeldRows(const BagInput& input, int64_t bags);
};

// The row that an id names, which is out of range if the id is bad.
inline int64_t RowOf(const BagInput& input, int64_t id) {
  if (!input.wraps || InRange(id, input.bound)) return id;
  if (!input.is_unsigned) return (id % input.bound + input.bound) % input.bound;
  return (input.ids.wide ? static_cast<uint64_t>(id) : static_cast<uint32_t>(id)) % input.bound;
}

extern template class BagSums<float>;
extern template class BagSums<double>;

}  // namespace jax_aclnn
