#include "cpu/kernels/families.h"

namespace jax_aclnn::KERNEL_LEVEL {

void ListKernels(Kernels& kernels) {
  ListBags(kernels);
  ListCopies(kernels);
  ListFinishRows(kernels);
  ListGather(kernels);
  ListLerp(kernels);
  ListPairs(kernels);
  ListRowAdds(kernels);
  ListRunSums(kernels);
  ListScores(kernels);
  ListSoftmax(kernels);
}

}  // namespace jax_aclnn::KERNEL_LEVEL
