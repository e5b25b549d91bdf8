// Interpolates from the nearer end, which keeps both ends exact.
#include "cpu/kernels/caches.h"
#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

// One row of an operand.
template <typename T>
class LerpInput {
 public:
  INLINE LerpInput(const LerpBox::Operand& operand, int64_t row)
      : data_(reinterpret_cast<const T*>(operand.data) + row * operand.row_stride),
        varies_(operand.varies),
        first_(Load(data_)) {}

  template <typename Lanes>
  INLINE auto At(int64_t i, Lanes lanes) const {
    return varies_ ? Load(lanes, data_ + i) : Splat(lanes, first_);
  }

 private:
  const T* data_;
  bool varies_;
  Wide<T> first_;
};

template <typename T, typename Weight>
void LerpReal(const LerpBox box) {
  constexpr Wide<T> kHalf = 0.5, kOne = 1;
  for (int64_t row = 0; row < box.rows; ++row) {
    const LerpInput<T> starts(box.start, row), ends(box.end, row);
    const LerpInput<Weight> weights(box.weight, row);
    T* const result = reinterpret_cast<T*>(box.result) + row * box.columns;
    const bool stream = box.stream && CanStream(result);
    const auto lerp = [&](int64_t i, auto start, auto end, auto w) INLINE_LAMBDA {
      const auto near_start = (w < 0 ? -w : w) < kHalf;
      const auto base = near_start ? start : end, step = near_start ? w : w - kOne;
      const auto rounded = Round<T>(base + step * (end - start));
      stream ? Stream(result + i, rounded) : Write(result + i, rounded);
    };
    // The usual case has its own loop over whole vectors, which works on the weight only once.
    int64_t done = 0;
    if (box.start.varies && box.end.varies && !box.weight.varies) {
      constexpr Constant<kLanes<Wide<T>>> lanes;
      const auto w = weights.At(0, lanes);
      for (; done + lanes <= box.columns; done += lanes) {
        lerp(done, starts.At(done, lanes), ends.At(done, lanes), w);
      }
    }
    ForLanes<Wide<T>>(box.columns - done, [&](int64_t offset, auto lanes) INLINE_LAMBDA {
      const int64_t i = done + offset;
      lerp(i, starts.At(i, lanes), ends.At(i, lanes), weights.At(i, lanes));
    });
  }
  if (box.stream) FinishStreaming();
}

#if !defined(__AVX2__)
template <typename Part>
void LerpComplex(const LerpBox box) {
  struct Complex {
    Part re, im;
  };
  for (int64_t row = 0; row < box.rows; ++row) {
    for (int64_t i = 0; i < box.columns; ++i) {
      const auto at = [&](const LerpBox::Operand& operand) {
        const int64_t offset = row * operand.row_stride + (operand.varies ? i : 0);
        return reinterpret_cast<const Complex*>(operand.data)[offset];
      };
      const Complex start = at(box.start), end = at(box.end), w = at(box.weight);
      const bool near_start = w.re * w.re + w.im * w.im < Part{0.25};
      const Complex base = near_start ? start : end, gap = {end.re - start.re, end.im - start.im};
      const Part re = near_start ? w.re : w.re - 1;
      Part* result = reinterpret_cast<Part*>(box.result) + 2 * (row * box.columns + i);
      result[0] = base.re + (re * gap.re - w.im * gap.im);
      result[1] = base.im + (re * gap.im + w.im * gap.re);
    }
  }
}
#endif

void Lerp(const LerpBox& box) {
  WithFloat(box.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    box.weight_dtype == box.dtype ? LerpReal<T, T>(box) : LerpReal<T, Wide<T>>(box);
  });
}

}  // namespace

void KERNEL_LEVEL::ListLerp(Kernels& kernels) {
  kernels.lerp = Lerp;
  // With AVX-512, GCC fuses the multiply and add of a complex product, whatever -ffp-contract says.
#if !defined(__AVX2__)
  kernels.lerp_complex = [](const LerpBox& box) {
    box.dtype == Dtype::kComplex64 ? LerpComplex<float>(box) : LerpComplex<double>(box);
  };
#endif
}

}  // namespace jax_aclnn
