#include "args/bag.h"

#include <limits>

namespace jax_aclnn {

BagArgs BagArgs::OfEmbeddingBag(const Call& call) {
  BagArgs op(call, call.Operand("table"), call.Result("pooled"));
  op.ReadMode(call);
  return op;
}

BagArgs BagArgs::OfQuantized(const Call& call) {
  const int64_t bits = call.Integer("bits");
  Require(bits == 8 || bits == 4, "8 or 4 bits");
  BagArgs op(call, call.Operand("table"), call.Result("pooled"), bits);
  op.ReadMode(call);
  Require(op.mode != BagMode::kArgmax && op.mode != BagMode::kPick, "a sum, a mean or a maximum");
  return op;
}

BagArgs BagArgs::OfBackward(const Call& call) {
  BagArgs op(call, call.Result("table"), call.Operand("pooled"));
  op.ReadMode(call);
  Require(op.mode != BagMode::kMax && op.mode != BagMode::kArgmax, "a linear mode");
  op.initial = InitialValueOf(call, "table", op.table);
  return op;
}

BagArgs BagArgs::OfDots(const Call& call) {
  BagArgs op(call, call.Operand("table"), call.Operand("pooled"));
  op.dots = call.Result("dots");
  Require(op.pooled.dtype == op.table.dtype && op.dots->dtype == Widened(op.table.dtype) &&
              SameShape(*op.dots, op.index.buffer),
          "pooled rows of the table's dtype, and a widened result for each id");
  return op;
}

BagArgs::BagArgs(const Call& call, const Buffer& table, const Buffer& pooled, int bits)
    : table(table),
      pooled(pooled),
      bits(bits),
      axis(AxisOf(call, table)),
      groups(table.Count(0, axis)),
      bound(table.dims[axis]),
      width(table.Count(axis + 1, table.rank)),
      padding(call.Integer("padding")),
      index(IndexArg::Of(call, bound, axis)),
      offsets(call.OptionalOperand("offsets")) {
  const Buffer& ids = index.buffer;
  const int64_t list_axes = ids.rank - 1;
  Require(bits ? table.dtype == Dtype::kUint8 && width > bits : IsFloat(table.dtype),
          "a matrix of floats, or of quantized rows, for each group");
  Require(table.rank <= axis + 2, "a matrix of floats, or one column, for each group");
  const int64_t values =
      bits ? (width - bits) * 8 / bits : width;  // The factors take `bits` bytes.
  Require(list_axes >= axis && SameAxes(ids, 0, table, 0, axis), "lists of ids for each group");
  Require(pooled.rank == ids.rank + offsets.has_value() && SameAxes(pooled, 0, ids, 0, list_axes) &&
              pooled.dims[pooled.rank - 1] == values,
          "a pooled row for each bag");
  lists = ids.Count(0, list_axes);
  length = ids.dims[list_axes];
  bags = offsets ? pooled.dims[list_axes] : 1;
  if (offsets) {
    Require(offsets->rank == ids.rank && SameAxes(*offsets, 0, ids, 0, list_axes) &&
                offsets->dims[list_axes] - 1 == bags,
            "an offset for each bag, and one for the end");
    RequireIdDtype(*offsets);
  }
}

void BagArgs::ReadMode(const Call& call) {
  mode = call.Choice("mode", kBagModeNames).value;
  const bool gives_positions = mode == BagMode::kArgmax;
  const Dtype dtype = bits ? Dtype::kFloat32 : table.dtype;
  const bool widens = mode == BagMode::kSum && pooled.dtype == Widened(dtype);
  Require(widens || pooled.dtype == (gives_positions ? Dtype::kInt32 : dtype),
          "pooled rows of the table's dtype");
  Require(!gives_positions || length <= std::numeric_limits<int32_t>::max(),
          "fewer than 2^31 ids in a list");

  if (const auto given = call.OptionalOperand("positions")) {
    Require(mode == BagMode::kPick, "positions only for a pick");
    Require(given->dtype == Dtype::kInt32 && SameShape(*given, pooled),
            "an int32 position for each pooled value");
    positions = reinterpret_cast<const int32_t*>(given->data);
  } else {
    Require(mode != BagMode::kPick, "an int32 position for each pooled value");
  }
  if (const auto given = call.OptionalOperand("weights")) {
    Require(
        mode == BagMode::kSum && given->dtype == Widened(dtype) && SameShape(*given, index.buffer),
        "a sum, with a weight for each id");
    weights = given->data;
  }
}

}  // namespace jax_aclnn
