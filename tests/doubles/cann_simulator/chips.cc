// The families of chips, and what each offers.
#include "state.h"

namespace cannsim {

Chip chip() {
  const std::string& name = state().chip;
  if (name.starts_with("Ascend950") || name.starts_with("Ascend910_95")) return Chip::k950;
  if (name.starts_with("Ascend310P")) return Chip::k310P;
  if (name.starts_with("Ascend310B")) return Chip::k310B;
  // Plain "Ascend910B" is a first-generation chip.
  const bool a2 = name.starts_with("Ascend910B") && name != "Ascend910B";
  return a2 || name.starts_with("Ascend910_93") ? Chip::kA2 : Chip::k910;
}

bool chip_has(const std::string& op) {
  // Each family has a subset of the ops of the one before it in `Chip`.
  static constexpr std::pair<const char*, Chip> kLastWithOp[] = {
      {"aclnnGather", Chip::kA2},
      {"aclnnIndexAdd", Chip::kA2},
      {"aclnnScatter", Chip::k950},
      {"aclnnScatterAdd", Chip::k950},
      {"aclnnInplaceIndexCopy", Chip::k950},
      {"aclnnEmbeddingDenseBackward", Chip::k910},
      {"aclnnLerps", Chip::k910},
      {"aclnnInplaceLerps", Chip::k910},
      {"aclnnSplitWithSize", Chip::k910},
      {"aclnnLerp", Chip::k310P},
      {"aclnnInplaceLerp", Chip::k310P},
      {"aclnnCat", Chip::k310P},
      {"aclnnEmbeddingBag", Chip::k310P},
      {"aclnnIndexSelect", Chip::k310P},
      {"aclnnSplitTensor", Chip::k310P},
      {"aclnnEmbedding", Chip::k310B},
      {"aclnnInplaceZero", Chip::k310B},
  };
  for (const auto& [name, last] : kLastWithOp) {
    if (op == name) return chip() <= last;
  }
  return false;
}

size_t stream_limit() {
  if (chip() == Chip::k310B) return 512;
  if (chip() == Chip::k310P) return 1024;
  return chip() == Chip::k910 ? 2048 : 1984;
}

}  // namespace cannsim
