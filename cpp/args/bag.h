// The operands of embedding_bag and its derivatives, checked.
#pragma once

#include "args/common.h"

namespace jax_aclnn {

// table [*groups, bound, width], where the attribute "axis" counts the group axes, and ids
// [*groups, *lists, length]. offsets [*groups, *lists, bags + 1] cut each list into bags; without
// them, a list is one bag. `pooled` has a row for each bag. Ids equal to the attribute "padding"
// are skipped, and those after a list's last offset are never read. The pooled rows of a
// sum may be widened, but not those of dots.
struct BagArgs {
  // table ids offsets? weights? positions? -> pooled
  static BagArgs OfEmbeddingBag(const Call& call);
  // table ids offsets? weights? -> pooled, in float32, for "sum", "mean" or "max". A row of the
  // table is uint8: codes of the attribute "bits", the first in the low bits, then a scale and a
  // bias, in float32 for 8 bits and float16 for 4. A value is code * scale + bias.
  static BagArgs OfQuantized(const Call& call);
  // table? pooled ids offsets? weights? positions? -> table
  static BagArgs OfBackward(const Call& call);
  // table ids offsets? pooled -> dots, each id's row times its bag's pooled row
  static BagArgs OfDots(const Call& call);

  Buffer table, pooled;
  int bits;                                     // 0 unless the table is quantized.
  int64_t axis, groups, bound, width, padding;  // The width is the table's, as it is stored.
  IndexArg index;
  std::optional<Buffer> offsets;
  int64_t lists, length, bags;  // `lists` counts all groups, and the others one list.
  BagMode mode = BagMode::kSum;
  const char* weights = nullptr;       // kSum may have a widened weight for each id.
  const int32_t* positions = nullptr;  // kPick has one for each pooled value.
  std::optional<Buffer> dots;
  std::optional<Buffer> initial;  // What a gradient is added to. Absent, it starts as zeros.

 private:
  BagArgs(const Call& call, const Buffer& table, const Buffer& pooled, int bits = 0);
  void ReadMode(const Call& call);
};

}  // namespace jax_aclnn
