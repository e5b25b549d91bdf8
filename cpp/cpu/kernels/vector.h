// Vectors of this SIMD level's width, and loops that are written once for vectors and scalars.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/kernels/kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define INLINE __attribute__((always_inline)) inline
#define INLINE_LAMBDA __attribute__((always_inline))

namespace jax_aclnn {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <typename T>
struct VectorOf<T, 1> {
  using Type = T;
};
template <typename T, int kCount = kLanes<T>>
using Vector = typename VectorOf<T, kCount>::Type;

// Compile-time values and types, to pass to generic lambdas.
template <int kValue>
struct Constant {
  constexpr operator int() const { return kValue; }
};
template <typename T>
struct Tag {
  using Type = T;
};
#define TYPE_OF(tag) typename decltype(tag)::Type

INLINE constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

template <typename T>
INLINE T Read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
INLINE void Write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

template <typename To, typename From>
INLINE To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return Read<To>(&value);
}

INLINE char* Bytes(void* data) { return static_cast<char*>(data); }

template <typename T, int kCount>
INLINE Vector<T, kCount> Splat(Constant<kCount>, T value) {
  return value - Vector<T, kCount>{};  // Adding zero would lose the sign of -0.
}

// Stops the compiler from vectorising a loop, where that would cost more than it gains.
INLINE void KeepScalar() { asm volatile(""); }

// Calls body(i, lanes) so as to cover [i, count), which is less than a vector of T: by shorter
// vectors down to 16 bytes, and then by scalars.
template <typename T, typename Body>
INLINE void ForTail(int64_t i, int64_t count, const Body& body) {
  if (i == count) return;
  const auto shorter = [&](auto bytes) INLINE_LAMBDA {
    if constexpr (bytes < kVectorBytes) {
      constexpr Constant<bytes / sizeof(T)> lanes;
      if (i + lanes <= count) body(i, lanes), i += lanes;
    }
  };
  shorter(Constant<32>{});
  shorter(Constant<16>{});
  for (; i < count; ++i) {
    KeepScalar();
    body(i, Constant<1>{});
  }
}

// Calls body(i, lanes) so as to cover [0, count) once.
template <typename T, typename Body>
INLINE void ForLanes(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) body(i, Constant<kLanes<T>>{});
  ForTail<T>(i, count, body);
}

// Neighbouring values of a row, few enough to stay in registers while many rows are added to them.
template <typename T, int kVectors, int kCount>
struct Strip {
  static constexpr int64_t kSize = kVectors * kCount;

  // Calls body(vector, its offset in the strip, lanes) for each vector.
  template <typename Body>
  INLINE void ForEach(const Body& body) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) body(vectors[v], v * kCount, Constant<kCount>{});
  }

  Vector<T, kCount> vectors[kVectors] = {};
};

// Calls body(i, strip of zeros) so as to cover [0, count) once, with as few strips as may be.
template <typename T, typename Body>
INLINE void ForStrips(int64_t count, const Body& body) {
  constexpr int kMostVectors = 8;  // Half the registers of SSE2 and AVX2.
  int64_t i = 0;
  const auto strip = [&](auto vectors) INLINE_LAMBDA {
    if (i + vectors * kLanes<T> > count) return false;
    body(i, Strip<T, vectors, kLanes<T>>{});
    i += vectors * kLanes<T>;
    return true;
  };
  while (strip(Constant<kMostVectors>{})) continue;
  strip(Constant<4>{});
  strip(Constant<2>{});
  strip(Constant<1>{});
  ForTail<T>(i, count, [&](int64_t i, auto lanes) INLINE_LAMBDA { body(i, Strip<T, 1, lanes>{}); });
}

}  // namespace
}  // namespace jax_aclnn
