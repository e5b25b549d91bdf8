#include "args/embedding.h"

namespace jax_aclnn {

EmbeddingArgs EmbeddingArgs::OfEmbedding(const Call& call) {
  EmbeddingArgs op(call, call.Operand("table"), call.Result("values"), /*may_widen=*/false);
  op.fill = call.OptionalOperand("fill");
  Require(!op.fill || (op.fill->dtype == op.table.dtype && op.fill->size() == 1),
          "one value of the table's dtype to fill with");
  return op;
}

EmbeddingArgs EmbeddingArgs::OfIndexAdd(const Call& call) {
  EmbeddingArgs op(call, call.Result("table"), call.Operand("values"), /*may_widen=*/true);
  op.initial = InitialValueOf(call, "table", op.table);
  return op;
}

EmbeddingArgs EmbeddingArgs::OfIndexCopy(const Call& call) {
  EmbeddingArgs op(call, call.Result("table"), call.Operand("values"), /*may_widen=*/false);
  op.initial = InitialValueOf(call, "table", op.table);
  return op;
}

EmbeddingArgs::EmbeddingArgs(const Call& call, const Buffer& table, const Buffer& values,
                             bool may_widen)
    : table(table),
      values(values),
      axis(AxisOf(call, table)),
      groups(table.Count(0, axis)),
      bound(table.dims[axis]),
      width(table.Count(axis + 1, table.rank)),
      index(IndexArg::Of(call, bound, axis)) {
  const Buffer& ids = index.buffer;
  const int64_t row_axes = table.rank - axis - 1;
  Require(values.dtype == table.dtype || (may_widen && values.dtype == Widened(table.dtype)),
          "values of the table's dtype");
  Require(values.rank == ids.rank + row_axes && SameAxes(values, 0, table, 0, axis) &&
              SameAxes(values, axis, ids, axis, ids.rank - axis) &&
              SameAxes(values, ids.rank, table, axis + 1, row_axes),
          "one row of values for each index");
  count = ids.Count(axis, ids.rank);
  for (int64_t i = 0; i < axis; ++i) {
    Require(ids.dims[i] == table.dims[i] || ids.dims[i] == 1, "an index that broadcasts");
    group_starts.Append(table.dims[i], {ids.Stride(i)});
  }
}

}  // namespace jax_aclnn
