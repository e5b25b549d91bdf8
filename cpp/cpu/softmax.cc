// segment_softmax, in four passes over the ids and with no sort.
#include <algorithm>
#include <limits>

#include "args/edges.h"
#include "cpu/handlers.h"
#include "cpu/pairs.h"
#include "cpu/simd.h"
#include "host/index.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

// About this many cells are looked up at a time, and stay in the first-level cache until used.
constexpr int64_t kLookedUpCells = 2 << 10;

bool SoftmaxOfGroup(const Workers& workers, const PairIds& pairs, int64_t heads,
                    const float* logits, float* shares) {
  const Kernels& kernels = ActiveKernels();
  const Scratch<float> table(pairs.bound * heads);
  const auto reduce = [&](Reduction reduction, float start, const float* rows) {
    std::fill_n(table.get(), pairs.bound * heads, start);
    return ReducePairs(workers,
                       {.dtype = Dtype::kFloat32,
                        .reduction = reduction,
                        .table = reinterpret_cast<char*>(table.get()),
                        .rows = reinterpret_cast<const char*>(rows),
                        .stride = heads,
                        .columns = heads},
                       pairs);
  };
  // Combines each row with its segment's row of the table, which is zeros for a skipped id.
  const auto combine = [&](auto kernel, const float* rows) {
    const int64_t block = CeilDiv(kLookedUpCells, heads), row_bytes = heads * sizeof(float);
    ParallelFor(workers, pairs.count, GrainFor(4 * row_bytes), [&](int64_t k, int64_t end) {
      const Scratch<float> found(block * heads);
      for (; k < end; k += block) {
        const int64_t count = std::min(block, end - k);
        kernels.take_rows({.to = reinterpret_cast<char*>(found.get()),
                           .table = reinterpret_cast<const char*>(table.get()),
                           .ids = pairs.ids + k,
                           .count = count,
                           .bound = pairs.bound,
                           .row_bytes = row_bytes,
                           .stream = false});
        kernel(shares + k * heads, rows + k * heads, found.get(), count * heads);
      }
    });
  };
  // With a finite start, a segment that is all -inf has powers of zero, and not NaN.
  const bool all_valid = reduce(Reduction::kMax, std::numeric_limits<float>::lowest(), logits);
  combine(kernels.shifted_exp, logits);
  reduce(Reduction::kSum, 0, shares);
  combine(kernels.divide_or_zero, shares);
  return all_valid;
}

}  // namespace

void SegmentSoftmax(const HostCall& call) {
  const SoftmaxArgs op(call);
  const Index index(op.index);
  if (op.shares.size() == 0) return index.Check();
  PrepareResult(op.shares);
  const Workers& inner = op.groups < call.workers().threads() ? call.workers() : CallingThread();
  ParallelForEach(call.workers(), op.groups, [&](int64_t group) {
    const int64_t first = group * op.count * op.heads;
    const PairIds pairs = {index.ids() + group * op.count, op.count, op.index.bound};
    if (!SoftmaxOfGroup(inner, pairs, op.heads,
                        reinterpret_cast<const float*>(op.logits.data) + first,
                        reinterpret_cast<float*>(op.shares.data) + first))
      index.Check();
  });
}

}  // namespace jax_aclnn::cpu
