// The operands of split and concatenate, checked. Every back end starts from these.
#pragma once

#include <vector>

#include "ffi/call.h"

namespace jax_aclnn {

// The pieces, laid end to end along `axis`, make the whole.
struct Pieces {
  // split(whole) -> *pieces
  static Pieces OfSplit(const Call& call);
  // concatenate(*pieces) -> whole
  static Pieces OfConcatenate(const Call& call);

  Buffer whole;
  std::vector<Buffer> pieces;
  int64_t axis;

 private:
  Pieces(const Call& call, const Buffer& whole, std::vector<Buffer> pieces);
};

}  // namespace jax_aclnn
