// Fetching memory early, and writing it past the cache.
#pragma once

#include "cpu/kernels/vector.h"

namespace jax_aclnn {
namespace {

constexpr int64_t kStreamAlignment = 16;

INLINE bool CanStream(const void* to) {
  return reinterpret_cast<uintptr_t>(to) % kStreamAlignment == 0;
}

// Writes past the cache, which saves reading the old contents. Needs CanStream(to) for values of
// 16 bytes or more, and FinishStreaming() before another thread reads.
template <typename T>
INLINE void Stream(void* to, T value) {
#if defined(__SSE2__)
  if constexpr (sizeof(T) == kStreamAlignment) {
    return _mm_stream_si128(static_cast<__m128i*>(to), BitCast<__m128i>(value));
  } else if constexpr (sizeof(T) > kStreamAlignment) {
    struct Halves {
      Vector<char, sizeof(T) / 2> low, high;
    };
    const auto halves = BitCast<Halves>(value);
    Stream(to, halves.low);
    return Stream(Bytes(to) + sizeof(T) / 2, halves.high);
  }
#endif
  Write(to, value);
}

// Needs CanStream(to).
INLINE void StreamBytes(char* to, const char* from, int64_t bytes) {
  int64_t i = 0;
  for (; i + kStreamAlignment <= bytes; i += kStreamAlignment) {
    Stream(to + i, Read<Vector<char, kStreamAlignment>>(from + i));
  }
  if (i < bytes) __builtin_memcpy(to + i, from + i, bytes - i);
}

INLINE void FinishStreaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

[[gnu::noinline, maybe_unused]] void ZeroBytes(char* to, int64_t bytes) {
  __builtin_memset(to, 0, bytes);
}

// `row` need not be in range: a prefetch never faults, and unsigned arithmetic never overflows.
INLINE uintptr_t AddressOfRow(const void* base, int64_t row, int64_t stride_bytes) {
  return reinterpret_cast<uintptr_t>(base) + static_cast<uint64_t>(row) * stride_bytes;
}

// Into the second-level cache, which can have far more misses in flight than the first. That
// nearly doubles the rate of random reads.
INLINE void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address), /*for writing=*/0, /*locality=*/2);
  asm volatile("");  // GCC drops the call of a function that only prefetches.
}

// Fetches rows at random addresses early enough to hide the latency of memory.
class RowPrefetcher {
 public:
  RowPrefetcher() = default;
  // Fetches `row_bytes` of each row, from `first_byte` on. An empty table may be null.
  INLINE RowPrefetcher(const void* table, int64_t stride_bytes, int64_t row_bytes,
                       int64_t first_byte = 0)
      : base_(reinterpret_cast<uintptr_t>(table) + first_byte),
        stride_bytes_(stride_bytes),
        bytes_(Min(row_bytes, kMostBytes)),
        straddles_(bytes_ > kShortRowBytes &&
                   (base_ | stride_bytes) % (bytes_ <= kHalfLine ? kHalfLine : kCacheLineBytes) !=
                       0) {}

  // How many rows ahead to fetch.
  INLINE int64_t distance() const { return Min(kMostRows, kBytesInFlight / (bytes_ + 1) + 1); }

  INLINE void operator()(int64_t row) const {
    const uintptr_t start = base_ + static_cast<uint64_t>(row) * stride_bytes_;
    Prefetch(start);
    for (int64_t i = kCacheLineBytes; i < bytes_; i += kCacheLineBytes) Prefetch(start + i);
    if (straddles_) Prefetch(start + bytes_ - 1);
  }

  // The hardware prefetcher follows a longer row by itself.
  static constexpr int64_t kMostBytes = 1024;

 private:
  // Enough to keep the second-level cache's misses in flight; more only queue up.
  static constexpr int64_t kBytesInFlight = 8192, kMostRows = 32;
  // A row this short seldom crosses into a second cache line.
  static constexpr int64_t kShortRowBytes = 16, kHalfLine = kCacheLineBytes / 2;

  uintptr_t base_ = 0;
  int64_t stride_bytes_ = 0, bytes_ = 0;
  bool straddles_ = false;  // A row that starts inside a cache line can end in one more.
};

}  // namespace
}  // namespace jax_aclnn
