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

#if defined(__AVX2__)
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

template <typename Body>
INLINE auto WithFlag(bool flag, const Body& body) {
  return flag ? body(Constant<true>{}) : body(Constant<false>{});
}

INLINE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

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

template <typename T, int kCount>
INLINE Vector<T, kCount> Splat(Constant<kCount>, T value) {
  return value - Vector<T, kCount>{};  // Adding zero would lose the sign of -0.
}

// Calls body(i, lanes) so as to cover [0, count) once: by vectors of T, then by scalars.
template <typename T, typename Body>
INLINE void ForLanes(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) body(i, Constant<kLanes<T>>{});
  for (; i < count; ++i) body(i, Constant<1>{});
}

constexpr int64_t kStreamAlignment = 16;

INLINE bool CanStream(const void* to) {
  return reinterpret_cast<uintptr_t>(to) % kStreamAlignment == 0;
}

// Writes past the cache, which saves reading the old contents. Needs CanStream(to) for values of
// 16 bytes or more, and FinishStreaming() before another thread reads.
template <typename T>
INLINE void Stream(void* to, T value) {
#if defined(__SSE2__)
  if constexpr (sizeof(T) == 16) {
    return _mm_stream_si128(static_cast<__m128i*>(to), BitCast<__m128i>(value));
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 32) {
    const auto both = BitCast<__m256i>(value);
    Stream(to, _mm256_castsi256_si128(both));
    return Stream(static_cast<char*>(to) + 16, _mm256_extracti128_si256(both, 1));
  }
#endif
  Write(to, value);
}

INLINE void FinishStreaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// `row` need not be in range: a prefetch never faults, and unsigned arithmetic never overflows.
INLINE uintptr_t AddressOfRow(const void* base, int64_t row, int64_t stride_bytes) {
  return reinterpret_cast<uintptr_t>(base) + static_cast<uint64_t>(row) * stride_bytes;
}

INLINE void Prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<void*>(address)); }

// Fetches rows at random addresses early enough to hide the latency of memory.
class RowPrefetcher {
 public:
  INLINE RowPrefetcher(const void* base, int64_t stride_bytes, int64_t row_bytes)
      : base_(base), stride_bytes_(stride_bytes), bytes_(Min(row_bytes, kMostBytes)) {}

  // How many rows ahead to fetch.
  INLINE int64_t distance() const { return Min(kMostRows, kBytesInFlight / (bytes_ + 1) + 1); }

  INLINE void operator()(int64_t row) const {
    const uintptr_t start = AddressOfRow(base_, row, stride_bytes_), last = start + bytes_ - 1;
    for (int64_t i = 0; i < bytes_; i += kCacheLineBytes) Prefetch(start + i);
    Prefetch(last);  // A row that starts inside a cache line can end in one more.
  }

 private:
  // A core keeps a few dozen cache lines in flight; more only queue up.
  static constexpr int64_t kBytesInFlight = 4096, kMostRows = 32;
  // The hardware prefetcher follows a longer row by itself.
  static constexpr int64_t kMostBytes = 1024;

  const void* base_;
  int64_t stride_bytes_, bytes_;
};

}  // namespace
}  // namespace jax_aclnn
