// Vectors of this SIMD level's width, and loops that are written once for vectors and scalars.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/kernels/families.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

// Forced inlining would make an unoptimised or a sanitized build take several times as long.
#if defined(__OPTIMIZE__) && !defined(NO_FORCED_INLINING)
#define INLINE_LAMBDA __attribute__((always_inline))
#else
#define INLINE_LAMBDA
#endif
#define INLINE INLINE_LAMBDA inline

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

// Hides how a row's address was made. GCC would else keep an offset on the stack for each vector of
// it, and with more loads for each row, fewer rows can wait for memory at once.
template <typename T>
INLINE T* Opaque(T* row) {
  asm("" : "+r"(row));
  return row;
}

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

// Calls body(width), with a constant if it is among these. The loop over a narrow row would cost
// more than its work.
template <int... kWidths, typename Body>
INLINE void WithWidths(int64_t width, const Body& body) {
  if (!((width == kWidths && (body(Constant<kWidths>{}), true)) || ...)) body(width);
}

// Neighbouring values of a row, few enough to stay in registers while many rows are added to them.
// Half the vectors line up with each end, so they may overlap: load them all before storing any.
template <typename T, int kVectors, int kCount, typename Size>
struct Strip {
  // Calls body(vector, its offset in the strip, lanes) for each vector.
  template <typename Body>
  INLINE void ForEach(const Body& body) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const int64_t offset = 2 * v < kVectors ? v * kCount : size - (kVectors - v) * kCount;
      body(vectors[v], offset, Constant<kCount>{});
    }
  }

  Size size;  // It is at least half of what the vectors hold.
  Vector<T, kCount> vectors[kVectors] = {};
};

// Calls body(i, strip of zeros) so as to cover [0, count) once. Each strip is a pass over the rows,
// so there are as few as may be. Spilling a register or two costs less than a second pass.
template <typename T, int kMostVectors = 16, typename Body>
INLINE void ForStrips(int64_t count, const Body& body) {
  int64_t i = 0;
  // With a constant size, these are up to 20% faster than strips that overlap.
  const auto whole = [&](auto vectors, auto lanes) INLINE_LAMBDA {
    if (i + vectors * lanes > count) return false;
    body(i, Strip<T, vectors, lanes, Constant<vectors * lanes>>{});
    i += vectors * lanes;
    return true;
  };
  // Covers all that is left, or nothing if that would not fill the vectors. What is left must be
  // less than twice as much as they hold.
  const auto rest = [&](auto vectors, auto lanes) INLINE_LAMBDA {
    const int64_t left = count - i;
    if (left <= vectors * lanes) return void(whole(vectors, lanes));
    body(i, Strip<T, 2 * vectors, lanes, int64_t>{left});
    i = count;
  };
  constexpr Constant<kLanes<T>> full;
  while (whole(Constant<kMostVectors>{}, full)) continue;
  if constexpr (kMostVectors > 8) rest(Constant<8>{}, full);
  rest(Constant<4>{}, full);
  rest(Constant<2>{}, full);
  rest(Constant<1>{}, full);
  if (i == count) return;
  if constexpr (kVectorBytes > 32) rest(Constant<1>{}, Constant<32 / sizeof(T)>{});
  if constexpr (kVectorBytes > 16) rest(Constant<1>{}, Constant<16 / sizeof(T)>{});
  constexpr Constant<1> scalar;  // Less than 16 bytes are left.
  if constexpr (sizeof(T) == 4) rest(Constant<2>{}, scalar);
  while (whole(Constant<1>{}, scalar)) KeepScalar();
}

}  // namespace
}  // namespace jax_aclnn
