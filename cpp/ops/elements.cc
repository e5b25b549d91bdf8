#include "ops/elements.h"

#include "ops/rows.h"

namespace jax_aclnn {

Elements Elements::OfGather(const Call& call) {
  return Elements(call, call.Operand(0), call.Result(), std::nullopt);
}

Elements Elements::OfScatterAdd(const Call& call) {
  return Elements(call, call.Result(), call.Operand(2), InitialValueOf(call));
}

Elements::Elements(const Call& call, const Buffer& table, const Buffer& values,
                   std::optional<Buffer> initial)
    : table(table),
      values(values),
      initial(initial),
      axis(AxisOf(call, table)),
      bound(table.dims[axis]),
      index(call, call.Operand(1), bound, call.Integer("mapped_axes")) {
  const Buffer& ids = index.buffer();
  Require(values.dtype == table.dtype, "values of the table's dtype");
  Require(ids.rank == table.rank && values.rank == table.rank, "operands of one rank");
  for (int64_t i = 0; i < table.rank; ++i) {
    const int64_t size = values.dims[i];
    Require(ids.dims[i] == size || (i < axis && ids.dims[i] == 1), "one value for each index");
    if (i == axis || size <= table.dims[i]) continue;
    Require(i < axis && table.dims[i] == 1, "an index no larger than the table");
    table_broadcasts = true;
  }
}

}  // namespace jax_aclnn
