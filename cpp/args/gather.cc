#include "args/gather.h"

namespace jax_aclnn {

GatherArgs GatherArgs::OfGather(const Call& call) {
  return GatherArgs(call, call.Operand("table"), call.Result("values"), std::nullopt);
}

GatherArgs GatherArgs::OfScatterAdd(const Call& call) {
  const Buffer table = call.Result("table");
  return GatherArgs(call, table, call.Operand("values"), InitialValueOf(call, "table", table));
}

GatherArgs GatherArgs::OfScatter(const Call& call) {
  GatherArgs op = OfScatterAdd(call);
  const Reduction reduction = op.reduction = call.Choice("reduce", kReductionNames).value;
  op.includes_self = call.Integer("include_self") == 1;
  const Dtype dtype = op.table.dtype;
  const bool orders = reduction == Reduction::kMax || reduction == Reduction::kMin;
  Require(!op.table_broadcasts, "a table that does not broadcast");
  Require(orders ? !IsComplex(dtype)
                 : op.includes_self && (reduction == Reduction::kLast ||
                                        (reduction == Reduction::kProduct && !IsHalf(dtype))),
          "a reduction that suits the dtype and include_self");
  return op;
}

GatherArgs::GatherArgs(const Call& call, const Buffer& table, const Buffer& values,
                       std::optional<Buffer> initial)
    : table(table),
      values(values),
      initial(initial),
      axis(AxisOf(call, table)),
      bound(table.dims[axis]),
      index(IndexArg::Of(call, bound, call.Integer("mapped_axes"))) {
  const Buffer& ids = index.buffer;
  Require(values.dtype == table.dtype, "values of the table's dtype");
  Require(ids.rank == table.rank && values.rank == table.rank, "operands of one rank");
  for (int64_t i = 0; i < table.rank; ++i) {
    const int64_t size = values.dims[i];
    Require(ids.dims[i] == size || (i != axis && ids.dims[i] == 1), "one value for each index");
    if (i == axis || size <= table.dims[i]) continue;
    Require(i < axis && table.dims[i] == 1, "an index no larger than the table");
    table_broadcasts = true;
  }
}

}  // namespace jax_aclnn
