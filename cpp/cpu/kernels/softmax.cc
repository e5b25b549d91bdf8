// The arithmetic of a softmax.
#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

// For x <= 0 or NaN, to about one unit in the last place. What would be subnormal is zero.
template <int kCount>
INLINE Vector<float, kCount> Exp(Constant<kCount>, Vector<float, kCount> x) {
  using Floats = Vector<float, kCount>;
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  // The logarithm of 2 in two parts, of which the first times an exponent is exact.
  constexpr float kLn2 = 0.6931471805599453, kHigh = 0x1.62ep-1f;
  constexpr float kLow = 0.6931471805599453 - static_cast<double>(kHigh);
  const Floats shifted = x * (1 / kLn2) + kRounder, exponent = shifted - kRounder;
  const Floats rest = x - exponent * kHigh - exponent * kLow;
  constexpr float kTaylor[] = {1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1, 1};
  Floats series = Floats{} + 1.0f / 5040;
  for (const float coefficient : kTaylor) series = series * rest + coefficient;
  const auto power = BitCast<Floats>((BitCast<Vector<uint32_t, kCount>>(shifted) + 127) << 23);
  return x < -87.3f ? Floats{} : series * power;
}

void ShiftedExp(float* to, const float* logits, const float* shifts, int64_t count) {
  ForLanes<float>(count, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    Store(to + i, Exp(lanes, Load(lanes, logits + i) - Load(lanes, shifts + i)));
  });
}

void DivideOrZero(float* to, const float* powers, const float* totals, int64_t count) {
  ForLanes<float>(count, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    const auto total = Load(lanes, totals + i), share = Load(lanes, powers + i) / total;
    Store(to + i, total == 0 ? decltype(share){} : share);
  });
}

}  // namespace

void KERNEL_LEVEL::ListSoftmax(Kernels& kernels) {
  kernels.shifted_exp = ShiftedExp;
  kernels.divide_or_zero = DivideOrZero;
}

}  // namespace jax_aclnn
