// The operands of embedding_bag and its derivatives, checked.
#pragma once

#include "ops/bag_mode.h"
#include "ops/index.h"

namespace jax_aclnn {

// table [*groups, bound, width], where the attribute "axis" counts the group axes. The index is
// [*groups, *lists, length]. Operand 2 cuts each list into bags, at offsets [*groups, *lists,
// bags + 1]; without it, a list is one bag. `pooled` has a row for each bag. Ids equal to the
// attribute "padding" are skipped, and those after a list's last offset are never read.
struct Bags {
  // The index is operand 1.
  Bags(const Call& call, const Buffer& table, const Buffer& pooled);

  // Reads operand 3 as the mode needs it: weights for kSum, if any, or positions for kPick.
  void ReadFactors(const Call& call);

  // Where a bag starts in the flattened index, which is where the one before it ends.
  int64_t Offset(int64_t list, int64_t bag) const {
    return list * length + (offsets.data ? offsets[list * (bags + 1) + bag] : bag * length);
  }

  // Throws for the first bad id that is in a bag.
  void CheckIds() const;

  Buffer table, pooled;
  int64_t axis, groups, bound, width, padding;
  Index index;
  int64_t lists, length, bags;  // In all groups; ids in a list; bags in a list.
  Ids offsets;
  BagMode mode = BagMode::kSum;
  const char* weights = nullptr;       // One for each id, in the widened dtype.
  const int32_t* positions = nullptr;  // One for each pooled value.
};

[[noreturn]] void ThrowBadOffset(int64_t offset, const std::string& place, int64_t length);

}  // namespace jax_aclnn
