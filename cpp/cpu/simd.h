// Chooses among the SIMD levels that the kernels are built for.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace jax_aclnn {

// The levels that this machine can run, slowest first. The last one is the default.
std::vector<std::string> SimdLevels();
std::string SimdLevel();
void SetSimdLevel(const std::string& name);

const Kernels& ActiveKernels();

}  // namespace jax_aclnn
