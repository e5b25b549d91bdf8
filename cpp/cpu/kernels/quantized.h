// Reads quantized rows. args/bag.h has their format.
#pragma once

#include <utility>

#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

template <int kBits>
struct Quantized {
  using Factor = std::conditional_t<kBits == 8, float, Float16>;
  static constexpr int kPerByte = 8 / kBits, kFactorBytes = 2 * sizeof(Factor);

  struct Factors {
    float scale, bias;
  };
  // `tail` is where a row's codes end.
  static INLINE Factors FactorsAt(const uint8_t* tail) {
    const Factor scale = Read<Factor>(tail), bias = Read<Factor>(tail + sizeof(Factor));
    return {Load(&scale), Load(&bias)};
  }
};

template <int kCount>
INLINE Vector<int32_t, kCount> LoadBytes(Constant<kCount>, const uint8_t* from) {
  using Result = Vector<int32_t, kCount>;
  if constexpr (kCount == 1) {
    return *from;
#if defined(__AVX512F__)
  } else if constexpr (kCount == 16) {
    return BitCast<Result>(_mm512_maskz_cvtepu8_epi32(kAllLanes, Read<__m128i>(from)));
#endif
#if defined(__AVX2__)
  } else if constexpr (kCount == 8) {
    return BitCast<Result>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Read<int64_t>(from))));
#endif
  } else {
    return __builtin_convertvector(Read<Vector<uint8_t, kCount>>(from), Result);
  }
}

template <int kCount>
INLINE Vector<float, kCount> ToFloats(Constant<kCount>, Vector<int32_t, kCount> codes) {
  if constexpr (kCount == 1) {
    return codes;
  } else {
    return __builtin_convertvector(codes, Vector<float, kCount>);
  }
}

// to[2 * i] = even[i], and to[2 * i + 1] = odd[i].
template <int kCount>
INLINE void StoreInterleaved(Constant<kCount>, float* to, Vector<float, kCount> even,
                             Vector<float, kCount> odd) {
  if constexpr (kCount == 1) {
    to[0] = even, to[1] = odd;
  } else {
    [&]<int... k>(std::integer_sequence<int, k...>) INLINE_LAMBDA {
      Write(to, __builtin_shufflevector(even, odd, (k / 2 + k % 2 * kCount)...));
      Write(to + kCount,
            __builtin_shufflevector(even, odd, (kCount / 2 + k / 2 + k % 2 * kCount)...));
    }(std::make_integer_sequence<int, kCount>());
  }
}

}  // namespace
}  // namespace jax_aclnn
