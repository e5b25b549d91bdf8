#include "args/quantize.h"

namespace jax_aclnn {

QuantizeArgs::QuantizeArgs(const Call& call)
    : rows(call.Operand("rows")),
      data(call.Result("data")),
      faults(call.Result("faults")),
      bits(call.Integer("bits")) {
  Require(bits == 8 || bits == 4, "8 or 4 bits");
  Require(IsFloat(rows.dtype) && rows.rank > 0, "rows of floats");
  const int64_t last = rows.rank - 1;
  width = rows.dims[last];
  Require(width > 0 && (bits == 8 || width % 2 == 0), "codes that fill whole bytes");
  row_bytes = width / (8 / bits) + bits;  // The scale and the bias take `bits` bytes.
  Require(data.dtype == Dtype::kUint8 && data.rank == rows.rank &&
              SameAxes(data, 0, rows, 0, last) && data.dims[last] == row_bytes,
          "a packed row for each row");
  Require(
      faults.dtype == Dtype::kInt32 && faults.rank == last && SameAxes(faults, 0, rows, 0, last),
      "a fault for each row");
}

}  // namespace jax_aclnn
