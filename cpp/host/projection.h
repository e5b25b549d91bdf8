// Imaginary threads, with which `python -m benchmarks threads` projects a call onto many cores.
//
// The chunks of each parallel loop run one after another. Each is timed, and dealt to the thread
// with the least work so far. That ignores bandwidth and wake-ups, so it gives a ceiling.
// Only a build with the option JAX_ACLNN_PROJECTION has them.
#pragma once

#include "host/parallel.h"

namespace jax_aclnn {

// From now on, handlers get this many imaginary threads, or with 0 their real ones.
void ProjectOntoThreads(int64_t threads);

// The imaginary threads, or null.
const Workers* ProjectedWorkers();

// The seconds that those threads would have saved since the last call of this.
double TakeProjectedSavings();

}  // namespace jax_aclnn
