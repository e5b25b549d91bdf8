// The CUDA back end. jax_aclnn/_backends/cuda/ composes each op from launches of kernels/.
#pragma once

#include "cuda/call.h"

namespace jax_aclnn::cuda {

// Runs the attribute "job" (see kernels/job.h) with "lanes". The job's fields get the buffers of
// their names, and the attributes that "numbers" lists. A result hides the operand of its name, and
// operands named "after" only precede the launch. It never waits, so it can be captured in a graph.
// Launches that have the same attribute "kernel" must have the same source.
void Launch(const DeviceCall& call);

// Compiles and loads a launch's kernels, in XLA's initialize stage. Loading takes a lock of the
// whole driver, so once the program runs it could deadlock with another GPU's collective. It loads
// one for each alignment, because a slice that XLA has fused into the call gets its address later.
void Load(const DeviceCall& call);

// It waits for the stream, and then raises as host/report.h says.
void Report(const DeviceCall& call);

}  // namespace jax_aclnn::cuda
