#include "ops/pieces.h"

#include <utility>

#include "ops/rows.h"

namespace jax_aclnn {

Pieces Pieces::OfSplit(const Call& call) {
  std::vector<Buffer> pieces;
  for (int64_t i = 0; i < call.result_count(); ++i) pieces.push_back(call.Result(i));
  return Pieces(call, call.Operand(0), std::move(pieces));
}

Pieces Pieces::OfConcatenate(const Call& call) {
  std::vector<Buffer> pieces;
  for (int64_t i = 0; i < call.operand_count(); ++i) pieces.push_back(call.Operand(i));
  return Pieces(call, call.Result(), std::move(pieces));
}

Pieces::Pieces(const Call& call, const Buffer& whole, std::vector<Buffer> parts)
    : whole(whole), pieces(std::move(parts)), axis(AxisOf(call, whole)) {
  int64_t remaining = whole.dims[axis];
  for (const Buffer& piece : pieces) {
    Require(piece.dtype == whole.dtype && piece.rank == whole.rank &&
                SameAxes(piece, 0, whole, 0, axis) &&
                SameAxes(piece, axis + 1, whole, axis + 1, whole.rank - axis - 1),
            "pieces like the whole, except along the axis");
    Require(piece.dims[axis] <= remaining, "pieces that add up to the whole");
    remaining -= piece.dims[axis];
  }
  Require(remaining == 0, "pieces that add up to the whole");
}

}  // namespace jax_aclnn
