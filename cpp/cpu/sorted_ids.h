// Groups equal ids together, keeping their order.
#pragma once

#include <vector>

#include "cpu/kernels/kernels.h"
#include "cpu/memory.h"

namespace jax_aclnn {

// Sorts by least-significant-digit radix, in parallel. Time and memory follow the number of ids.
class SortedIds {
 public:
  // Ids outside [0, bound) are left out.
  SortedIds(const Workers& workers, Ids ids, int64_t count, int64_t bound);

  // How many passes over the keys a sort takes.
  static int PassesFor(int64_t bound);

  int64_t size() const { return size_; }
  int64_t id(int64_t i) const { return keys_[i] >> shift_; }
  int64_t position(int64_t i) const { return keys_[i] & ((uint64_t{1} << shift_) - 1); }
  Keys Slice(int64_t begin, int64_t end) const {
    return {keys_.get() + begin, end - begin, shift_};
  }

  // Boundaries, from 0 to size(), of pieces of about `target` keys that keep equal ids together.
  // An id with twice that many keys has a piece to itself.
  std::vector<int64_t> Cuts(int64_t target) const;

 private:
  int64_t FirstAtLeast(int64_t id) const;

  Scratch<uint64_t> keys_;
  int shift_;
  int64_t size_;
};

}  // namespace jax_aclnn
