#include "ops/bags.h"

#include <algorithm>
#include <limits>

#include "ops/rows.h"

namespace jax_aclnn {
namespace {

void CheckOffsets(const Buffer& buffer, int64_t length) {
  const Ids offsets = IdsOf(buffer);
  const int64_t size = buffer.size(), per_list = buffer.dims[buffer.rank - 1];
  for (int64_t first = 0; first < size; first += per_list) {
    for (int64_t i = first; i < first + per_list; ++i) {
      if (i == first ? offsets[i] != 0 : offsets[i] < offsets[i - 1] || offsets[i] > length) {
        ThrowBadOffset(offsets[i], DescribePosition(buffer, i, 0), length);
      }
    }
  }
}

}  // namespace

void ThrowBadOffset(int64_t offset, const std::string& place, int64_t length) {
  throw std::invalid_argument(
      "offsets must start at 0, never decrease and not pass the end of the " +
      std::to_string(length) + " indices, got " + std::to_string(offset) + " at position " + place);
}

Bags::Bags(const Call& call, const Buffer& table, const Buffer& pooled)
    : table(table),
      pooled(pooled),
      axis(AxisOf(call, table)),
      groups(table.Count(0, axis)),
      bound(table.dims[axis]),
      width(table.dims[table.rank - 1]),
      padding(call.Integer("padding")),
      index(call, call.Operand(1), bound, axis) {
  const Buffer& ids = index.buffer();
  const std::optional<Buffer> cuts = call.OptionalOperand(2);
  const int64_t list_axes = ids.rank - 1;
  Require(IsFloat(table.dtype) && table.rank == axis + 2, "a matrix of floats for each group");
  Require(list_axes >= axis && SameAxes(ids, 0, table, 0, axis), "lists of ids for each group");
  Require(pooled.rank == ids.rank + cuts.has_value() && SameAxes(pooled, 0, ids, 0, list_axes) &&
              pooled.dims[pooled.rank - 1] == width,
          "a pooled row for each bag");
  lists = ids.Count(0, list_axes);
  length = ids.dims[list_axes];
  bags = cuts ? pooled.dims[list_axes] : 1;
  if (cuts) {
    Require(cuts->rank == ids.rank && SameAxes(*cuts, 0, ids, 0, list_axes) &&
                cuts->dims[list_axes] - 1 == bags,
            "an offset for each bag, and one for the end");
    CheckOffsets(*cuts, length);
    offsets = IdsOf(*cuts);
  }
}

void Bags::ReadFactors(const Call& call) {
  constexpr std::string_view kInOrderOfMode[] = {"sum", "mean", "max", "argmax", "pick"};
  const auto* found =
      std::find(std::begin(kInOrderOfMode), std::end(kInOrderOfMode), call.Text("mode"));
  Require(found != std::end(kInOrderOfMode), "a known mode");
  mode = static_cast<BagMode>(found - kInOrderOfMode);
  const bool gives_positions = mode == BagMode::kArgmax;
  Require(pooled.dtype == (gives_positions ? Dtype::kInt32 : table.dtype),
          "pooled rows of the table's dtype");
  Require(!gives_positions || length <= std::numeric_limits<int32_t>::max(),
          "fewer than 2^31 ids in a list");

  const std::optional<Buffer> factors = call.OptionalOperand(3);
  if (mode == BagMode::kPick) {
    Require(factors && factors->dtype == Dtype::kInt32 && SameShape(*factors, pooled),
            "an int32 position for each pooled value");
    positions = reinterpret_cast<const int32_t*>(factors->data);
  } else if (factors) {
    Require(mode == BagMode::kSum && factors->dtype == Widened(table.dtype) &&
                SameShape(*factors, index.buffer()),
            "a sum, with a weight for each id");
    weights = factors->data;
  }
}

void Bags::CheckIds() const {
  for (int64_t list = 0; list < lists; ++list) index.Check(Offset(list, 0), Offset(list, bags));
}

}  // namespace jax_aclnn
