// The operands of quantize, checked.
#pragma once

#include "core/call.h"

namespace jax_aclnn {

// rows -> data faults. Rows of floats [..., width] become rows of bytes: codes of `bits` bits, a
// scale and a bias. `faults` has a RowFault for each row. A row with a fault gets zero bytes.
struct QuantizeArgs {
  explicit QuantizeArgs(const Call& call);

  Buffer rows, data, faults;
  int64_t bits, width, row_bytes;
};

}  // namespace jax_aclnn
