#include "cpu/bag_sums.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "host/index.h"

namespace jax_aclnn {

// The usual case, in loops that are vectorised: the bags follow one another, and no id is skipped.
template <typename Real>
bool BagSums<Real>::ListIfAllCount(const BagInput& input, std::span<const BagRun::Bag> bags) {
  const int64_t begin = bags.front().begin;
  int64_t count = 0;
  int64_t* const ends = lists.ends.data();
  for (size_t b = 0; b < bags.size(); ++b) ends[b] = count += bags[b].end - bags[b].begin;
  const Ids ids = input.ids + begin;
  if (begin + count != bags.back().end || input.padding >= 0 ||
      !AllInRange(ids, count, input.bound))
    return false;
  if (input.weights)
    std::copy_n(reinterpret_cast<const Real*>(input.weights) + begin, count, lists.weights.data());
  ids.Visit([&](const auto* typed) { std::copy_n(typed, count, lists.rows.data()); });
  return true;
}

template <typename Real>
bool BagSums<Real>::ListEach(const BagInput& given, std::span<const BagRun::Bag> bags) {
  const BagInput input = given;
  const Real* const weights = reinterpret_cast<const Real*>(input.weights);
  int64_t* const rows = lists.rows.data();
  bool all_valid = true;
  int64_t count = 0;
  if (!weights && !input.wraps && input.padding < 0) {  // Padded bags get a loop of their own.
    int64_t total = 0;
    input.ids.Visit([&](const auto* ids) {
      for (size_t b = 0; b < bags.size(); ++b) {
#pragma GCC unroll 4
        for (int64_t k = bags[b].begin, end = bags[b].end; k < end; ++k) {
          rows[count] = ids[k];
          count += InRange(ids[k], input.bound);
        }
        lists.ends[b] = count;
        total += bags[b].end - bags[b].begin;
      }
    });
    return count == total;
  }
  for (size_t b = 0; b < bags.size(); ++b) {
    for (int64_t k = bags[b].begin, end = bags[b].end; k < end; ++k) {
      const int64_t row = rows[count] = RowOf(input, input.ids[k]);
      if (weights) lists.weights[count] = weights[k];
      all_valid &= InRange(row, input.bound);
      count += InRange(row, input.bound) & (row != input.padding);
    }
    lists.ends[b] = count;
  }
  return all_valid;
}

// A bag's weights are first scaled by a power of two, which is exact, so that the largest is
// near 1. Their squares then neither overflow nor vanish. A bag whose divisor is zero gives zeros.
template <typename Real>
void BagSums<Real>::ListDivisors(const BagInput& input, int64_t bags) {
  const bool is_mean = input.pooling == Pooling::kMean;
  for (int64_t b = 0, begin = 0; b < bags; begin = lists.ends[b++]) {
    Real total = lists.ends[b] - begin;
    if (input.weights) {
      const std::span<Real> weights(lists.weights.data() + begin,
                                    lists.weights.data() + lists.ends[b]);
      Real largest = std::numeric_limits<Real>::min();
      for (const Real weight : weights) largest = std::max(largest, std::abs(weight));
      const int most = std::numeric_limits<Real>::max_exponent - 2;
      const Real unit = std::ldexp(Real{1}, -std::min(std::ilogb(largest), most));
      total = 0;
      for (Real& weight : weights) {
        weight *= unit;
        total += is_mean ? weight : weight * weight;
      }
      if (total == 0) std::fill(weights.begin(), weights.end(), 0);
    }
    lists.divisors[b] = total == 0 ? 1 : is_mean ? total : std::sqrt(total);
  }
}

template <typename Real>
void BagSums<Real>::KeepHeldRows(const BagInput& given, int64_t bags) {
  const BagInput input = given;
  int64_t* const rows = lists.rows.data();
  for (int64_t b = 0, k = 0, kept = 0; b < bags; lists.ends[b++] = kept) {
    for (const int64_t end = lists.ends[b]; k < end; ++k) {
      const int64_t row = rows[kept] = rows[k] - input.first_held;
      if (input.weights) lists.weights[kept] = lists.weights[k];
      kept += InRange(row, input.held);
    }
  }
}

template <typename Real>
bool BagSums<Real>::List(const BagInput& input, std::span<const BagRun::Bag> bags) {
  lists.Reserve(bags.back().end - bags.front().begin, bags.size());
  const bool all_valid = ListIfAllCount(input, bags) || ListEach(input, bags);
  if (input.pooling != Pooling::kSum) ListDivisors(input, bags.size());
  return all_valid;
}

template <typename Real>
bool BagSums<Real>::Sum(const BagInput& input, std::span<const BagRun::Bag> bags,
                        const RunSums& job) {
  bool all_valid = true;
  for (auto first = bags.begin(), end = first; first < bags.end(); first = end) {
    end = std::partition_point(first + 1, bags.end(), [&](const BagRun::Bag& bag) {
      return bag.end - first->begin <= kListedRows;
    });
    all_valid &= List(input, {first, end});
    if (input.held >= 0) KeepHeldRows(input, end - first);
    lists.Sum(job, first - bags.begin(), end - first, input.weights,
              input.pooling != Pooling::kSum);
  }
  return all_valid;
}

template class BagSums<float>;
template class BagSums<double>;

}  // namespace jax_aclnn
