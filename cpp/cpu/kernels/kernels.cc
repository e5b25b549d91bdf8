// Compiled once per SIMD level, with KERNEL_TABLE naming that level's table.
//
// Everything else here has internal linkage, and no standard-library function is instantiated.
// Otherwise the linker could keep an AVX2 copy of a function for all of its callers.
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/bags.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/elements.h"
#include "cpu/kernels/lerp.h"
#include "cpu/kernels/row_steps.h"
#include "cpu/kernels/row_sums.h"

namespace jax_aclnn {

const Kernels KERNEL_TABLE = {FillZero, CopyRows,   WidenHalves, NarrowHalves, TakeRows,
                              Gather,   ScatterAdd, Lerp,        AddRows,      AddSorted,
                              StepRows, Pool,       BagDots};

}  // namespace jax_aclnn
