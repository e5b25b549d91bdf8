// The kernel that fills a job's fields and runs it, and that kernel's arguments.
//
// The source depends on the job, the names, the dtypes and the alignment, and on no size. So a
// process compiles few kernels, and a program from JAX's persistent cache finds its own.
#pragma once

#include <string>
#include <vector>

#include "core/call.h"

namespace jax_aclnn::cuda {

constexpr int64_t kBlockThreads = 256;

std::string SourceOf(const Call& launch, bool is_aligned);

// A word for each of the kernel's parameters.
std::vector<int64_t> ArgumentsOf(const Call& launch);

// Whether each buffer that the attribute "packed" names starts at a multiple of 16 bytes.
bool IsAligned(const Call& launch);

}  // namespace jax_aclnn::cuda
