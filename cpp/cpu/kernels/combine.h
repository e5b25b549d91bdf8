// The reductions of single elements, other than sums. Only gather.cc includes this.
#pragma once

#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

template <int kBytes>
struct Element {
  char bytes[kBytes];
};

// This serves work that only moves elements.
template <typename Body>
INLINE auto WithElement(Dtype dtype, const Body& body) {
  const int64_t size = SizeOf(dtype);
  if (size == 1) return body(Tag<Element<1>>{});
  if (size == 2) return body(Tag<Element<2>>{});
  if (size == 4) return body(Tag<Element<4>>{});
  return size == 8 ? body(Tag<Element<8>>{}) : body(Tag<Element<16>>{});
}

template <typename Body>
INLINE auto WithOrdered(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kInt8) return body(Tag<int8_t>{});
  if (dtype == Dtype::kInt16) return body(Tag<int16_t>{});
  if (dtype == Dtype::kInt32) return body(Tag<int32_t>{});
  return dtype == Dtype::kInt64 ? body(Tag<int64_t>{}) : WithSummand(dtype, body);
}

template <typename Real>
struct Complex {
  Real real, imaginary;
};

template <typename T>
T Later(T, T value) {
  return value;
}

// Neither form branches on which is greater, which would be mispredicted half the time.
template <bool kIsMax, typename T>
T Extreme(T cell, T value) {
  if constexpr (!kIsHalf<T>) {
    if (__builtin_expect(value == value, true)) {
      return (kIsMax ? value > cell : value < cell) ? value : cell;
    }
  }
  using Bits =
      std::conditional_t<sizeof(T) == 8, uint64_t,
                         std::conditional_t<sizeof(T) == 4, uint32_t,
                                            std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>>;
  const Bits mask = -static_cast<Bits>(Beats<kIsMax>(Load(&value), Load(&cell)));
  return BitCast<T>(
      static_cast<Bits>((BitCast<Bits>(value) & mask) | (BitCast<Bits>(cell) & ~mask)));
}

template <typename T>
T Product(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return a * b;
  } else if constexpr (std::is_class_v<T>) {
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
  } else {
    return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  }
}

template <typename T, T kCombine(T, T)>
void CombineEach(void* table, const uint32_t* offsets, const void* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    T& cell = static_cast<T*>(table)[offsets[i]];
    cell = kCombine(cell, static_cast<const T*>(values)[i]);
    KeepScalar();
  }
}

template <typename T>
Combiner ExtremeCombiner(Reduction reduction) {
  if (reduction == Reduction::kMax) return CombineEach<T, Extreme<true, T>>;
  return CombineEach<T, Extreme<false, T>>;
}

}  // namespace

#if !defined(__AVX2__)

// args/gather.h says which dtypes each reduction takes.
Combiner baseline::CombinerFor(Reduction reduction, Dtype dtype) {
  const auto later = [](auto tag) -> Combiner {
    return CombineEach<TYPE_OF(tag), Later<TYPE_OF(tag)>>;
  };
  const auto product = [](auto tag) -> Combiner {
    return CombineEach<TYPE_OF(tag), Product<TYPE_OF(tag)>>;
  };
  if (reduction == Reduction::kLast) return WithElement(dtype, later);
  if (dtype == Dtype::kComplex64) return product(Tag<Complex<float>>{});
  if (dtype == Dtype::kComplex128) return product(Tag<Complex<double>>{});
  if (reduction == Reduction::kProduct) return WithSummand(dtype, product);
  return WithOrdered(dtype, [&](auto tag) { return ExtremeCombiner<TYPE_OF(tag)>(reduction); });
}

#endif

}  // namespace jax_aclnn
