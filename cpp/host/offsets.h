// The offsets of bags in host memory, and the error for one that is out of place.
#pragma once

#include <string>

#include "args/bag.h"
#include "host/index.h"
#include "host/parallel.h"

namespace jax_aclnn {

class BagOffsets {
 public:
  // Throws for the first bad offset.
  BagOffsets(const Workers& workers, const BagArgs& op);

  // Where a bag starts in the flattened ids, which is where the one before it ends.
  int64_t Start(int64_t list, int64_t bag) const {
    return list * length_ + (offsets_.data ? offsets_[list * (bags_ + 1) + bag] : bag * length_);
  }

  // Index::Check(), for the ids that are in a bag.
  void CheckIds(const Index& index) const;

 private:
  int64_t lists_, length_, bags_;
  Ids offsets_;
};

// The position of the first offset in [begin, end) that is out of place, or `end`. The last axis
// holds those of one list, which has `length` ids.
int64_t FirstBadOffset(const Buffer& buffer, int64_t begin, int64_t end, int64_t length);

[[noreturn]] void ThrowBadOffset(int64_t offset, const std::string& place, int64_t length);

}  // namespace jax_aclnn
