#include "args/lerp.h"

#include "core/axes.h"
#include "cpu/handlers.h"
#include "cpu/simd.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {

void Lerp(const HostCall& call) {
  const LerpArgs op(call);
  const Buffer& result = op.result;
  const Buffer operands[] = {op.start, op.end, op.weight};
  Axes<3> axes;
  for (int64_t i = 0; i < result.rank; ++i) {
    axes.Append(result.dims[i], {op.start.Stride(i), op.end.Stride(i), op.weight.Stride(i)});
  }
  const auto columns = axes.PopInnermost(), rows = axes.Innermost();
  // In place, the old contents are in the cache already, and bypassing it would only cost.
  const bool stream = result.data != op.start.data && PrepareResult(result);

  const int64_t size = result.element_bytes();
  ParallelFor(call.workers(), result.size(), GrainFor(2 * size), [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t row = begin / columns.size, column = begin % columns.size;
      const auto at = axes.At(row);
      const auto operand = [&](int i) {
        const int64_t offset = at[i] + column * columns.strides[i];
        return LerpBox::Operand{.data = operands[i].data + offset * operands[i].element_bytes(),
                                .row_stride = rows.strides[i],
                                .varies = columns.strides[i] != 0};
      };
      const int64_t width = std::min(columns.size - column, end - begin);
      const int64_t height =
          width < columns.size ? 1 : std::min(rows.size - row % rows.size, (end - begin) / width);
      (IsComplex(result.dtype) ? ActiveKernels().lerp_complex
                               : ActiveKernels().lerp)({.dtype = result.dtype,
                                                        .weight_dtype = op.weight.dtype,
                                                        .result = result.data + begin * size,
                                                        .start = operand(0),
                                                        .end = operand(1),
                                                        .weight = operand(2),
                                                        .rows = height,
                                                        .columns = width,
                                                        .stream = stream});
      begin += height * width;
    }
  });
}

}  // namespace jax_aclnn::cpu
