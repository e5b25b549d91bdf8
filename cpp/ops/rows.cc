#include "ops/rows.h"

namespace jax_aclnn {

int64_t AxisOf(const Call& call, const Buffer& buffer) {
  const int64_t axis = call.Integer("axis");
  Require(InRange(axis, buffer.rank), "an axis below the rank");
  return axis;
}

std::optional<Buffer> InitialValueOf(const Call& call) {
  const std::optional<Buffer> initial = call.OptionalOperand(0);
  Require(!initial || SameType(*initial, call.Result()), "a result like the first operand");
  return initial;
}

Rows Rows::OfEmbedding(const Call& call) {
  return Rows(call, call.Operand(0), call.Result(), false);
}

Rows Rows::OfIndexAdd(const Call& call) { return Rows(call, call.Result(), call.Operand(2), true); }

Rows::Rows(const Call& call, const Buffer& table, const Buffer& values, bool adds)
    : table(table),
      values(values),
      initial(adds ? InitialValueOf(call) : std::nullopt),
      axis(AxisOf(call, table)),
      groups(table.Count(0, axis)),
      bound(table.dims[axis]),
      width(table.Count(axis + 1, table.rank)),
      index(call, call.Operand(1), bound, axis) {
  const Buffer& ids = index.buffer();
  const int64_t row_axes = table.rank - axis - 1;
  Require(values.dtype == table.dtype || (adds && values.dtype == Widened(table.dtype)),
          "values of the table's dtype");
  Require(values.rank == ids.rank + row_axes && SameAxes(values, 0, table, 0, axis) &&
              SameAxes(values, axis, ids, axis, ids.rank - axis) &&
              SameAxes(values, ids.rank, table, axis + 1, row_axes),
          "one row of values for each index");
  count = ids.Count(axis, ids.rank);
  for (int64_t i = 0; i < axis; ++i) {
    Require(ids.dims[i] == table.dims[i] || ids.dims[i] == 1, "an index that broadcasts");
    index_offsets.Append(table.dims[i], {ids.Stride(i)});
  }
}

}  // namespace jax_aclnn
