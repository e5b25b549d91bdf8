// The best rows that one thread has seen for each of some queries.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "cpu/kernels/kernels.h"
#include "host/parallel.h"

namespace jax_aclnn {

// A score and an id in one integer, which is greater for a higher score, and then for a lower id.
struct Ranked {
  Ranked() = default;
  Ranked(float score, int32_t id) {
    const uint32_t bits = std::bit_cast<uint32_t>(score + 0.0f);  // The sum turns -0 into 0.
    rank = uint64_t{bits & kSign ? ~bits : bits | kSign} << 32 | static_cast<uint32_t>(~id);
  }

  float score() const {
    const uint32_t bits = rank >> 32;
    return std::bit_cast<float>(bits & kSign ? bits ^ kSign : ~bits);
  }
  int32_t id() const { return ~rank; }
  bool operator>(Ranked other) const { return rank > other.rank; }

  static constexpr uint32_t kSign = 1u << 31;
  uint64_t rank = 0;  // The default ranks below every row.
};

// A query's list fills up to twice `k`, and is then cut back to its best `k`. The last of those
// sets the threshold that later rows must pass.
class BestRows {
 public:
  // `excluded` has a sorted list for each query. Row r of the table has the id r - first_row.
  BestRows(std::span<const std::vector<int32_t>> excluded, int64_t k, int64_t first_row)
      : excluded_(excluded),
        k_(k),
        first_row_(first_row),
        lists_(excluded.size()),
        lasts_(excluded.size()),
        thresholds_(CeilDiv(excluded.size(), kQueryPanel) * kQueryPanel, INFINITY) {}

  static int64_t Room(int64_t k) { return 2 * k + 16; }

  // Call this before the rows from `row` on are offered, in rising order.
  const float* ThresholdsFrom(int64_t row) {
    for (size_t query = 0; query < lists_.size(); ++query) SetThreshold(query, row - first_row_);
    return thresholds_.data();
  }

  static void Offer(void* lists, int64_t query, int64_t row, float score) {
    BestRows& self = *static_cast<BestRows*>(lists);
    const Ranked offered(score, row - self.first_row_);
    if (!(score > -INFINITY) || !(offered > self.lasts_[query])) return;
    if (Contains(self.excluded_[query], offered.id())) return;
    std::vector<Ranked>& list = self.lists_[query];
    if (list.empty()) list.reserve(Room(self.k_));
    list.push_back(offered);
    if (std::ssize(list) < Room(self.k_)) return;
    KeepBest(list, self.k_);
    self.lasts_[query] = list.back();
    self.SetThreshold(query, offered.id());
  }

  const std::vector<Ranked>& list(int64_t query) const { return lists_[query]; }

  // Cuts the list to its best `k`. The worst of those comes last, and the others are unordered.
  static void KeepBest(std::vector<Ranked>& list, int64_t k) {
    if (std::ssize(list) < k) return;
    std::nth_element(list.begin(), list.begin() + k - 1, list.end(), std::greater());
    list.resize(k);
  }

 private:
  // This search does not branch on the ids. std::binary_search would mispredict at each step.
  static bool Contains(const std::vector<int32_t>& sorted, int32_t id) {
    if (sorted.empty()) return false;
    const int32_t* at = sorted.data();
    for (size_t left = sorted.size(); left > 1; left -= left / 2)
      at += (at[left / 2] <= id) * (left / 2);
    return *at == id;
  }

  // An equal score can win only with a lower id. A threshold of NaN lets every score pass.
  void SetThreshold(int64_t query, int64_t next_id) {
    using Limits = std::numeric_limits<float>;
    const Ranked last = lasts_[query];
    float& threshold = thresholds_[query] = last.rank ? last.score() : -INFINITY;
    if (last.id() <= next_id) return;
    // Let ties pass. The step must not be subnormal, because XLA's threads read those as zero.
    const float step = std::max(std::abs(threshold) * Limits::epsilon(), 2 * Limits::min());
    threshold -= step;
  }

  std::span<const std::vector<int32_t>> excluded_;
  int64_t k_, first_row_;
  std::vector<std::vector<Ranked>> lists_;
  std::vector<Ranked> lasts_;
  std::vector<float> thresholds_;
};

}  // namespace jax_aclnn
