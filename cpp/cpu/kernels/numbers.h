// The element types as the kernels compute with them: half types widen on load and round on store.
#pragma once

#include "cpu/kernels/vector.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jax_aclnn {
namespace {

enum class Bool : uint8_t {};
enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, Bfloat16>;

template <typename T>
using Wide =
    std::conditional_t<kIsHalf<T>, float, std::conditional_t<std::is_same_v<T, Bool>, uint8_t, T>>;

template <typename T>
constexpr bool kIsFloat = std::is_floating_point_v<Wide<T>>;

template <typename Body>
INLINE auto WithFloat(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat32) return body(Tag<float>{});
  if (dtype == Dtype::kBfloat16) return body(Tag<Bfloat16>{});
  return dtype == Dtype::kFloat16 ? body(Tag<Float16>{}) : body(Tag<double>{});
}

// Signed integers add as unsigned ones, whose wrapping is defined.
template <typename Body>
INLINE auto WithSummand(Dtype dtype, const Body& body) {
  if (IsFloat(dtype)) return WithFloat(dtype, body);
  if (dtype == Dtype::kBool) return body(Tag<Bool>{});
  if (SizeOf(dtype) == 1) return body(Tag<uint8_t>{});
  if (SizeOf(dtype) == 2) return body(Tag<uint16_t>{});
  return SizeOf(dtype) == 4 ? body(Tag<uint32_t>{}) : body(Tag<uint64_t>{});
}

template <typename T, typename Value>
INLINE Value Add(Value a, Value b) {
  if constexpr (std::is_same_v<T, Bool>) {
    return a | b;
  } else {
    return a + b;
  }
}

// For a maximum, or else a minimum. The first NaN beats everything, as in jnp.max.
template <bool kIsMax = true, typename Values>
INLINE auto Beats(Values challenger, Values best) {
  const auto is_first_nan = (challenger != challenger) & (best == best);
  if constexpr (kIsMax) {
    return (challenger > best) | is_first_nan;
  } else {
    return (challenger < best) | is_first_nan;
  }
}

#if defined(__AVX512F__)
// GCC 12 warns, wrongly, of an uninitialised value in the intrinsics that take no mask.
constexpr __mmask16 kAllLanes = 0xffff;
#endif

#if defined(__AVX2__)

// Instructions take and give at least 16 bytes, of which four halves are the first eight.
INLINE __m128i Padded(Vector<uint16_t, 4> bits) {
  return _mm_cvtsi64_si128(BitCast<int64_t>(bits));
}
INLINE auto Unpadded(__m128i bits) { return BitCast<Vector<uint16_t, 4>>(_mm_cvtsi128_si64(bits)); }

#endif

// GCC's own conversions of these vectors take several instructions where one will do.
template <int kCount>
INLINE Vector<uint32_t, kCount> ExtendBits(Vector<uint16_t, kCount> bits) {
  using Result = Vector<uint32_t, kCount>;
  if constexpr (kCount == 1) {
    return bits;
#if defined(__AVX512F__)
  } else if constexpr (kCount == 16) {
    return BitCast<Result>(_mm512_maskz_cvtepu16_epi32(kAllLanes, BitCast<__m256i>(bits)));
#endif
#if defined(__AVX2__)
  } else if constexpr (kCount == 8) {
    return BitCast<Result>(_mm256_cvtepu16_epi32(BitCast<__m128i>(bits)));
  } else if constexpr (kCount == 4) {
    return BitCast<Result>(_mm_cvtepu16_epi32(Padded(bits)));
#endif
  } else {
    return __builtin_convertvector(bits, Result);
  }
}

// Each value must fit 16 bits.
template <int kCount>
INLINE Vector<uint16_t, kCount> TruncateBits(Vector<uint32_t, kCount> bits) {
  using Result = Vector<uint16_t, kCount>;
  if constexpr (kCount == 1) {
    return bits;
#if defined(__AVX2__) && !defined(__AVX512F__)
  } else if constexpr (kCount == 8) {
    const auto all = BitCast<__m256i>(bits);
    return BitCast<Result>(
        _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
  } else if constexpr (kCount == 4) {
    return Unpadded(_mm_packus_epi32(BitCast<__m128i>(bits), BitCast<__m128i>(bits)));
#endif
  } else {
    return __builtin_convertvector(bits, Result);
  }
}

#if defined(__F16C__)

constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT;

INLINE float FromFloat16(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE Vector<float, 4> FromFloat16(Vector<uint16_t, 4> bits) { return _mm_cvtph_ps(Padded(bits)); }
INLINE Vector<float, 8> FromFloat16(Vector<uint16_t, 8> bits) {
  return _mm256_cvtph_ps(BitCast<__m128i>(bits));
}
INLINE uint16_t ToFloat16(float value) {
  return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(value), kToNearest));
}
INLINE Vector<uint16_t, 4> ToFloat16(Vector<float, 4> value) {
  return Unpadded(_mm_cvtps_ph(value, kToNearest));
}
INLINE Vector<uint16_t, 8> ToFloat16(Vector<float, 8> value) {
  return BitCast<Vector<uint16_t, 8>>(_mm256_cvtps_ph(value, kToNearest));
}
#if defined(__AVX512F__)
INLINE Vector<float, 16> FromFloat16(Vector<uint16_t, 16> bits) {
  return _mm512_maskz_cvtph_ps(kAllLanes, BitCast<__m256i>(bits));
}
INLINE Vector<uint16_t, 16> ToFloat16(Vector<float, 16> value) {
  return BitCast<Vector<uint16_t, 16>>(_mm512_maskz_cvtps_ph(kAllLanes, value, kToNearest));
}
#endif

#elif defined(__aarch64__)

INLINE float FromFloat16(uint16_t bits) { return Read<__fp16>(&bits); }
INLINE Vector<float> FromFloat16(Vector<uint16_t, 4> bits) {
  return BitCast<Vector<float>>(vcvt_f32_f16(BitCast<float16x4_t>(bits)));
}
INLINE uint16_t ToFloat16(float value) {
  const __fp16 half = value;
  return Read<uint16_t>(&half);
}
INLINE Vector<uint16_t, 4> ToFloat16(Vector<float> value) {
  return BitCast<Vector<uint16_t, 4>>(vcvt_f16_f32(BitCast<float32x4_t>(value)));
}

#else

// Neither conversion computes with a subnormal float32, which XLA's threads would flush to zero.
constexpr uint32_t kExponentOne = 1 << 23, kBiasGap = (127 - 15) * kExponentOne;
constexpr uint32_t kSmallestNormalHalf = kBiasGap + kExponentOne;

template <typename Halves, int kCount = sizeof(Halves) / 2>
INLINE Vector<float, kCount> FromFloat16(Halves halves) {
  using Floats = Vector<float, kCount>;
  using Bits = Vector<uint32_t, kCount>;
  const Bits bits = ExtendBits<kCount>(halves), magnitude = (bits & 0x7fff) << 13;
  const Floats subnormal = BitCast<Floats>(magnitude + kSmallestNormalHalf) - 0x1p-14f;
  Bits result = magnitude + kBiasGap;
  result = magnitude >= 31 * kExponentOne ? result + kBiasGap : result;
  result = magnitude < kExponentOne ? BitCast<Bits>(subnormal) : result;
  return BitCast<Floats>(result | (bits & 0x8000) << 16);
}

template <typename Floats, int kCount = sizeof(Floats) / 4>
INLINE Vector<uint16_t, kCount> ToFloat16(Floats values) {
  using Bits = Vector<uint32_t, kCount>;
  const Bits bits = BitCast<Bits>(values), magnitude = bits & 0x7fffffff;
  // The last bit of a float32 near 0.5 is worth one subnormal float16, so this addition rounds.
  const Bits subnormal = BitCast<Bits>(BitCast<Floats>(magnitude) + 0.5f) & 0xffff;
  Bits result = (magnitude - kBiasGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
  result = magnitude < kSmallestNormalHalf ? subnormal : result;
  result = magnitude >= kBiasGap + 31 * kExponentOne ? Bits{} + 0x7c00 : result;
  result = magnitude > 255 * kExponentOne ? (magnitude >> 13 & 0x3ff) | 0x7e00 : result;
  return TruncateBits<kCount>(result | (bits >> 16 & 0x8000));
}

#endif

template <typename T, int kCount>
INLINE Vector<Wide<T>, kCount> Load(Constant<kCount>, const T* from) {
  using Halves = Vector<uint16_t, kCount>;
  if constexpr (std::is_same_v<T, Float16>) {
    return FromFloat16(Read<Halves>(from));
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return BitCast<Vector<float, kCount>>(ExtendBits<kCount>(Read<Halves>(from)) << 16);
  } else {
    return Read<Vector<Wide<T>, kCount>>(from);
  }
}

template <typename T>
INLINE Wide<T> Load(const T* from) {
  return Load(Constant<1>{}, from);
}

// The stored form of widened values, rounded to the nearest and on a tie to even.
template <typename T, typename Values>
INLINE auto Round(Values values) {
  if constexpr (std::is_same_v<T, Float16>) {
    return ToFloat16(values);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    constexpr int kCount = sizeof(Values) / sizeof(float);
    const auto bits = BitCast<Vector<uint32_t, kCount>>(values), upper = bits >> 16;
    return TruncateBits<kCount>(values != values ? upper | 0x40
                                                 : (bits + 0x7fff + (upper & 1)) >> 16);
  } else {
    return values;
  }
}

template <typename T, typename Values>
INLINE void Store(T* to, Values values) {
  Write(to, Round<T>(values));
}

// One of the two types must be the other's widened form, or the same.
template <typename To, typename From>
INLINE void Convert(To* to, const From* from, int64_t count) {
  ForLanes<Wide<To>>(
      count, [&](int64_t i, auto lanes) INLINE_LAMBDA { Store(to + i, Load(lanes, from + i)); });
}

template <typename Sum>
INLINE void Clear(Sum* sums, int64_t count) {
  ForLanes<Sum>(count,
                [&](int64_t i, auto lanes) INLINE_LAMBDA { Store(sums + i, Splat(lanes, Sum{})); });
}

// Adds the upper half to the lower one, until one value is left.
template <typename T, int kCount>
INLINE T SumOfLanes(Vector<T, kCount> values) {
  if constexpr (kCount == 1) {
    return values;
  } else {
    struct Halves {
      Vector<T, kCount / 2> low, high;
    };
    const auto halves = BitCast<Halves>(values);
    return SumOfLanes<T, kCount / 2>(halves.low + halves.high);
  }
}

// Keeps the same number of partial sums at every SIMD level, and so gives the same bits.
template <typename T>
INLINE Wide<T> Dot(const T* a, const T* b, int64_t count) {
  constexpr int kPartialSums = 16;
  constexpr Constant<Min(kLanes<Wide<T>>, kPartialSums)> lanes;
  constexpr int kVectors = kPartialSums / lanes;
  Vector<Wide<T>, lanes> partial[kVectors] = {};
  int64_t i = 0;
  while (i + kPartialSums <= count) {
    for (int v = 0; v < kVectors; ++v, i += lanes) {
      partial[v] += Load(lanes, a + i) * Load(lanes, b + i);
    }
  }
  for (int half = kVectors / 2; half > 0; half /= 2) {
    for (int v = 0; v < half; ++v) partial[v] += partial[v + half];
  }
  Wide<T> total = SumOfLanes<Wide<T>, lanes>(partial[0]);
#pragma GCC unroll 4
  for (; i < count; ++i) total += Load(a + i) * Load(b + i), KeepScalar();
  return total;
}

}  // namespace
}  // namespace jax_aclnn
