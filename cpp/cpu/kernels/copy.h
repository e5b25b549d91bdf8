// Kernels that move whole rows.
#pragma once

#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

template <int kBytes>
INLINE void CopyBlock(char* to, const char* from) {
  Write(to, Read<Vector<char, kBytes>>(from));
}

// Calls body(copy), where copy(to, from) moves `bytes` with no call and no test of the size. A
// size between two block sizes takes blocks that overlap.
template <typename Body>
INLINE auto WithRowCopier(int64_t bytes, bool stream, const Body& body) {
  const auto one_block = [&](auto size) {
    return body([](char* to, const char* from)
                    INLINE_LAMBDA { CopyBlock<decltype(size){}>(to, from); });
  };
  const auto blocks = [&](auto size) {
    return body([bytes](char* to, const char* from) INLINE_LAMBDA {
      constexpr int kSize = decltype(size){};
      const int64_t last = bytes - kSize;
      CopyBlock<kSize>(to, from);
      if constexpr (kSize == kVectorBytes) {
        for (int64_t i = kSize; i < last; i += kSize) CopyBlock<kSize>(to + i, from + i);
      }
      CopyBlock<kSize>(to + last, from + last);
    });
  };
  if (stream && bytes % kStreamAlignment == 0) {
    return body([bytes](char* to, const char* from) INLINE_LAMBDA {
      for (int64_t i = 0; i < bytes; i += kStreamAlignment) {
        Stream(to + i, Read<Vector<char, kStreamAlignment>>(from + i));
      }
    });
  }
  if (bytes >= kVectorBytes) return blocks(Constant<kVectorBytes>{});
  if (bytes >= 16) return blocks(Constant<16>{});
  if (bytes >= 8) return blocks(Constant<8>{});
  if (bytes > 4) return blocks(Constant<4>{});
  if (bytes == 4) return one_block(Constant<4>{});
  return bytes == 1 ? one_block(Constant<1>{}) : blocks(Constant<2>{});
}

[[gnu::noinline]] void FillZero(char* to, int64_t bytes, bool stream) {
  int64_t i = 0;
  if (stream && CanStream(to)) {
    for (; i + kVectorBytes <= bytes; i += kVectorBytes) Stream(to + i, Vector<char>{});
    FinishStreaming();
  }
  if (i < bytes) __builtin_memset(to + i, 0, bytes - i);
}

void CopyRows(const RowCopy& job) {
  if (job.row_bytes == 0) return;
  const bool stream =
      job.stream && CanStream(job.to) && job.to_stride_bytes % kStreamAlignment == 0;
  WithRowCopier(job.row_bytes, stream, [job](auto copy) {
    for (int64_t row = 0; row < job.rows; ++row) {
      copy(job.to + row * job.to_stride_bytes, job.from + row * job.from_stride_bytes);
    }
  });
  if (stream) FinishStreaming();
}

template <typename Id, typename Copy>
bool TakeRowsWith(const RowTake job, const Id* ids, const Copy copy) {
  const RowPrefetcher prefetch(job.table, job.row_bytes, job.row_bytes);
  const int64_t ahead = prefetch.distance();
  bool all_valid = true;
  for (int64_t k = 0; k < Min(ahead, job.count); ++k) prefetch(ids[k]);
  for (int64_t k = 0; k < job.count; ++k) {
    if (k + ahead < job.count) prefetch(ids[k + ahead]);
    char* to = job.to + k * job.row_bytes;
    if (__builtin_expect(InRange(ids[k], job.bound), true)) {
      copy(to, job.table + ids[k] * job.row_bytes);
    } else {
      FillZero(to, job.row_bytes, false);
      all_valid = false;
    }
  }
  return all_valid;
}

bool TakeRows(const RowTake& job) {
  const bool stream = job.stream && CanStream(job.to);
  const bool all_valid = WithRowCopier(job.row_bytes, stream, [&](auto copy) {
    return job.ids.Visit([&](const auto* ids) { return TakeRowsWith(job, ids, copy); });
  });
  if (stream) FinishStreaming();
  return all_valid;
}

void WidenHalves(Dtype half, float* to, const char* from, int64_t count) {
  if (half == Dtype::kFloat16) return Convert(to, reinterpret_cast<const Float16*>(from), count);
  Convert(to, reinterpret_cast<const Bfloat16*>(from), count);
}

void NarrowHalves(Dtype half, char* to, const float* from, int64_t count) {
  if (half == Dtype::kFloat16) return Convert(reinterpret_cast<Float16*>(to), from, count);
  Convert(reinterpret_cast<Bfloat16*>(to), from, count);
}

}  // namespace
}  // namespace jax_aclnn
