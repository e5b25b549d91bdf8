// The families of kernels are compiled once for each SIMD level. KERNEL_LEVEL is the namespace of
// the level.
//
// Only the functions below have external linkage, and no family instantiates a function of the
// standard library. Otherwise the linker could keep an AVX2 copy of it for all of its callers.
#pragma once

#include "cpu/kernels/kernels.h"

namespace jax_aclnn {

// Combines values[i] into table[offsets[i]], in order of i.
using Combiner = void (*)(void* table, const uint32_t* offsets, const void* values, int64_t count);

// Scalar loops gain nothing from a higher level, so all levels call this. The exception is
// float16, for which the higher levels have conversions.
namespace baseline {
Combiner CombinerFor(Reduction, Dtype);  // Not for a sum.
}  // namespace baseline

}  // namespace jax_aclnn

namespace jax_aclnn::KERNEL_LEVEL {

void ListBags(Kernels&);
void ListCopies(Kernels&);
void ListFinishRows(Kernels&);
void ListGather(Kernels&);
void ListLerp(Kernels&);
void ListPairs(Kernels&);
void ListRowAdds(Kernels&);
void ListRunSums(Kernels&);
void ListScores(Kernels&);
void ListSoftmax(Kernels&);

}  // namespace jax_aclnn::KERNEL_LEVEL
