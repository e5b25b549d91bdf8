// Nothing here computes with a subnormal float32, which XLA's threads would flush to zero.
#include "host/halves.h"

#include <algorithm>
#include <bit>

namespace jax_aclnn {
namespace {

constexpr uint32_t kFloatInfinity = 0x7f800000, kFloat16Infinity = 0x7c00;
constexpr int kDroppedBits = 13;  // A float16 lacks this many bits of a float32's fraction.
constexpr uint32_t kExponentGap = (127 - 15) << 23;

uint32_t ShiftRounding(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// These two take and give magnitudes.
uint32_t WidenFloat16(uint32_t bits) {
  if (bits < 0x400) return std::bit_cast<uint32_t>(bits * 0x1p-24f);
  return (bits << kDroppedBits) + (bits < kFloat16Infinity ? kExponentGap : 2 * kExponentGap);
}

uint32_t NarrowToFloat16(uint32_t bits) {
  if (bits > kFloatInfinity) return 0x7e00 | (bits >> kDroppedBits & 0x3ff);
  const int below_normal = 113 - static_cast<int>(bits >> 23);
  if (below_normal > 0) {
    return ShiftRounding((bits & 0x7fffff) | 0x800000, std::min(kDroppedBits + below_normal, 25));
  }
  return std::min(ShiftRounding(bits - kExponentGap, kDroppedBits), kFloat16Infinity);
}

uint32_t NarrowToBfloat16(uint32_t bits) {
  return bits > kFloatInfinity ? bits >> 16 | 0x40 : ShiftRounding(bits, 16);
}

}  // namespace

void HalvesToFloats(Dtype half, float* to, const char* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = reinterpret_cast<const uint16_t*>(from)[i];
    to[i] = std::bit_cast<float>(half == Dtype::kBfloat16
                                     ? bits << 16
                                     : (bits & 0x8000) << 16 | WidenFloat16(bits & 0x7fff));
  }
}

void FloatsToHalves(Dtype half, char* to, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = std::bit_cast<uint32_t>(from[i]), magnitude = bits & 0x7fffffff;
    reinterpret_cast<uint16_t*>(to)[i] =
        (bits >> 16 & 0x8000) |
        (half == Dtype::kBfloat16 ? NarrowToBfloat16(magnitude) : NarrowToFloat16(magnitude));
  }
}

}  // namespace jax_aclnn
