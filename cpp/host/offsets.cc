#include "host/offsets.h"

#include <atomic>

namespace jax_aclnn {

BagOffsets::BagOffsets(const Workers& workers, const BagArgs& op)
    : lists_(op.lists), length_(op.length), bags_(op.bags) {
  if (!op.offsets) return;
  offsets_ = IdsOf(*op.offsets);
  const auto first_bad = [&](int64_t begin, int64_t end) {
    return FirstBadOffset(*op.offsets, begin, end, length_);
  };
  const int64_t size = op.offsets->size();
  std::atomic<bool> all_valid = true;
  ParallelFor(workers, size, GrainFor(sizeof(int64_t)), [&](int64_t begin, int64_t end) {
    if (first_bad(begin, end) < end) all_valid = false;
  });
  if (all_valid) return;
  const int64_t position = first_bad(0, size);
  ThrowBadOffset(offsets_[position], DescribePosition(*op.offsets, position, 0), length_);
}

void BagOffsets::CheckIds(const Index& index) const {
  if (!offsets_.data) return index.Check();
  for (int64_t list = 0; list < lists_; ++list) index.Check(Start(list, 0), Start(list, bags_));
}

int64_t FirstBadOffset(const Buffer& buffer, int64_t begin, int64_t end, int64_t length) {
  const int64_t count = buffer.dims[buffer.rank - 1];
  return IdsOf(buffer).Visit([&](const auto* offsets) {
    for (int64_t i = begin; i < end;) {
      if (i % count == 0 && offsets[i++] != 0) return i - 1;
      for (const int64_t last = std::min(CeilDiv(i, count) * count, end); i < last; ++i) {
        if (offsets[i] < offsets[i - 1] || offsets[i] > length) return i;
      }
    }
    return end;
  });
}

void ThrowBadOffset(int64_t offset, const std::string& place, int64_t length) {
  throw std::invalid_argument(
      "offsets must start at 0, never decrease and not pass the end of the " +
      std::to_string(length) + " indices, got " + std::to_string(offset) + " at position " + place);
}

}  // namespace jax_aclnn
