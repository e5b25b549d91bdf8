// The kernels are compiled one family at a time, once for each SIMD level. KERNEL_LEVEL is the
// namespace of the level.
//
// Only the functions below have external linkage, and no family instantiates a function of the
// standard library. Otherwise the linker could keep an AVX2 copy of it for all of its callers.
#pragma once

#include "cpu/kernels/kernels.h"

namespace jax_aclnn::KERNEL_LEVEL {

void ListBags(Kernels&);
void ListCopies(Kernels&);
void ListEdges(Kernels&);
void ListFinishRows(Kernels&);
void ListGather(Kernels&);
void ListLerp(Kernels&);
void ListRowAdds(Kernels&);
void ListRunSums(Kernels&);
void ListSoftmax(Kernels&);

}  // namespace jax_aclnn::KERNEL_LEVEL
