// How a bag reduces its rows. The kernels include this too.
#pragma once

namespace jax_aclnn {

enum class BagMode {
  kSum,
  kMean,
  kMax,
  kArgmax,  // For each column, the position in the list of its first maximum, or -1.
  kPick,    // For each column, the value at a position that kArgmax gave.
};

}  // namespace jax_aclnn
