// Kernels that move whole rows.
#include "cpu/kernels/caches.h"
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
INLINE auto WithRowCopier(int64_t bytes, const Body& body) {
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
  if (bytes >= kVectorBytes) return blocks(Constant<kVectorBytes>{});
  if (bytes >= 32) return blocks(Constant<Min(32, kVectorBytes)>{});
  if (bytes >= 16) return blocks(Constant<16>{});
  if (bytes >= 8) return blocks(Constant<8>{});
  if (bytes > 4) return blocks(Constant<4>{});
  if (bytes == 4) return one_block(Constant<4>{});
  return bytes == 1 ? one_block(Constant<1>{}) : blocks(Constant<2>{});
}

void CopyRows(const RowCopy& job) {
  if (job.row_bytes == 0) return;
  const auto copy_each = [job](auto copy) {
    for (int64_t row = 0; row < job.rows; ++row) {
      copy(job.to + row * job.to_stride_bytes, job.from + row * job.from_stride_bytes);
    }
  };
  if (job.stream && CanStream(job.to) && job.to_stride_bytes % kStreamAlignment == 0) {
    copy_each(
        [bytes = job.row_bytes](char* to, const char* from) { StreamBytes(to, from, bytes); });
    return FinishStreaming();
  }
  WithRowCopier(job.row_bytes, copy_each);
}

// Calls copy(to, from, k) for each row whose id is in range, and fills the others with zeros.
template <typename Id, typename Copy>
bool TakeEach(const RowTake job, const Id* ids, const Copy copy) {
  bool all_valid = true;
  for (int64_t k = 0; k < job.count; ++k) {
    char* to = job.to + k * job.row_bytes;
    if (__builtin_expect(InRange(ids[k], job.bound), true)) {
      copy(to, job.table + ids[k] * job.row_bytes, k);
    } else {
      ZeroBytes(to, job.row_bytes);
      all_valid = false;
    }
  }
  return all_valid;
}

// The same for short rows, with no branch for the processor to guess: padding copies zeros.
template <typename Id, typename Copy>
INLINE bool TakeEachPadded(const RowTake job, const Id* ids, const Copy copy) {
  alignas(kCacheLineBytes) static constexpr char kZeros[RowPrefetcher::kMostBytes] = {};
  const uintptr_t zeros = reinterpret_cast<uintptr_t>(kZeros);
  for (int64_t k = 0; k < job.count; ++k) {
    const int64_t id = ids[k];
    if (__builtin_expect(static_cast<uint64_t>(id) + 1 > static_cast<uint64_t>(job.bound), false))
      return TakeEach(job, ids, copy);
    const uintptr_t row = AddressOfRow(job.table, id, job.row_bytes);
    copy(job.to + k * job.row_bytes,
         reinterpret_cast<const char*>(row + ((zeros - row) & (id >> 63))), k);
  }
  return true;
}

INLINE bool Streams(const RowTake& job) {
  return job.stream && CanStream(job.to) && job.row_bytes % kStreamAlignment == 0;
}

// Fetches a later row one cache line for each that it copies. A burst of prefetches this long would
// stall the copy.
template <typename Id>
bool TakeLongRows(const RowTake job, const Id* ids) {
  constexpr int64_t kRowsAhead = 2;
  const int64_t bytes = job.row_bytes;
  const bool stream = Streams(job);
  const auto copy = [=](char* to, const char* from, int64_t k) INLINE_LAMBDA {
    const uintptr_t later = AddressOfRow(job.table, ids[Min(k + kRowsAhead, job.count - 1)], bytes);
    int64_t i = 0;
    for (; i + kCacheLineBytes <= bytes; i += kCacheLineBytes) {
      Prefetch(later + i);
      for (int64_t j = i; j < i + kCacheLineBytes; j += kVectorBytes) {
        const auto part = Read<Vector<char>>(from + j);
        stream ? Stream(to + j, part) : Write(to + j, part);
      }
    }
    Prefetch(later + bytes - 1);
    if (i < bytes && stream) return StreamBytes(to + i, from + i, bytes - i);
    if (i < bytes) __builtin_memcpy(to + i, from + i, bytes - i);
  };
  const bool all_valid = TakeEach(job, ids, copy);
  if (stream) FinishStreaming();
  return all_valid;
}

// Streams only rows that share cache lines. For the others, plain stores are as fast.
template <typename Id>
bool TakeShortRows(const RowTake job, const Id* ids) {
  const RowPrefetcher prefetch(job.table, job.row_bytes, job.row_bytes);
  const int64_t ahead = prefetch.distance();
  const int64_t fetched = job.bound * job.row_bytes > kCachedTableBytes ? job.count - ahead : 0;
  const auto take = [&](auto copy) {
    const auto each = [=](char* to, const char* from, int64_t k) INLINE_LAMBDA {
      if (k < fetched) prefetch(ids[k + ahead]);
      copy(to, from);
    };
    return job.pads ? TakeEachPadded(job, ids, each) : TakeEach(job, ids, each);
  };
  const int64_t bytes = job.row_bytes;
  if (!Streams(job) || bytes % kCacheLineBytes == 0) return WithRowCopier(bytes, take);
  const bool all_valid =
      take([bytes](char* to, const char* from) INLINE_LAMBDA { StreamBytes(to, from, bytes); });
  FinishStreaming();
  return all_valid;
}

// With a constant size, a row is a load and a store or two, and needs no multiplication.
template <typename Id, int kBytes>
[[gnu::noinline]] bool TakeNarrowRows(RowTake job, const Id* ids, Constant<kBytes>) {
  const RowPrefetcher prefetch(job.table, kBytes, kBytes);
  const int64_t ahead = prefetch.distance();
  const int64_t fetched = job.bound * kBytes > kCachedTableBytes ? job.count - ahead : 0;
  if (job.pads) {
    job.row_bytes = kBytes;
    return TakeEachPadded(job, ids, [&](char* to, const char* from, int64_t k) INLINE_LAMBDA {
      if (k < fetched) prefetch(ids[k + ahead]);
      __builtin_memcpy(to, from, kBytes);
    });
  }
  bool all_valid = true;
  const auto take = [&](int64_t k) INLINE_LAMBDA {
    if (const int64_t id = ids[k]; __builtin_expect(InRange(id, job.bound), true)) {
      __builtin_memcpy(job.to + k * kBytes, job.table + id * kBytes, kBytes);
    } else {
      __builtin_memset(job.to + k * kBytes, 0, kBytes);
      all_valid = false;
    }
  };
  int64_t k = 0;
  for (; k < fetched; ++k) prefetch(ids[k + ahead]), take(k);
  for (; k + 1 < job.count; k += 2) take(k), take(k + 1);
  if (k < job.count) take(k);
  return all_valid;
}

bool TakeRows(const RowTake& job) {
  bool all_valid;
  job.ids.Visit([&](const auto* ids) {
    WithWidths<2, 4, 8, 12, 16, 20, 24, 28, 32>(Streams(job) ? 0 : job.row_bytes, [&](auto bytes) {
      if constexpr (std::is_integral_v<decltype(bytes)>) {
        const bool is_long = job.row_bytes >= RowPrefetcher::kMostBytes;
        all_valid = is_long ? TakeLongRows(job, ids) : TakeShortRows(job, ids);
      } else {
        all_valid = TakeNarrowRows(job, ids, bytes);
      }
    });
  });
  return all_valid;
}

bool PutRows(const RowPut& put) {
  return WithRowCopier(put.row_bytes, [job = put](auto copy) {
    const RowPrefetcher prefetch(job.table, job.row_bytes, job.row_bytes);
    const int64_t ahead = prefetch.distance();
    const int64_t fetched = job.bound * job.row_bytes > kCachedTableBytes ? job.count - ahead : 0;
    bool all_valid = true;
    for (int64_t k = 0; k < job.count; ++k) {
      if (k < fetched) prefetch(job.ids[k + ahead]);
      if (const int64_t id = job.ids[k]; __builtin_expect(InRange(id, job.bound), true)) {
        copy(job.table + id * job.row_bytes, job.rows + k * job.row_bytes);
      } else {
        all_valid = false;
      }
    }
    return all_valid;
  });
}

void PutKeyed(const KeyedPut& put) {
  WithRowCopier(put.row_bytes, [job = put](auto copy) {
    const Keys& keys = job.keys;
    const RowPrefetcher fetch_table(job.table, job.row_bytes, job.row_bytes);
    const RowPrefetcher fetch_rows(job.rows, job.row_bytes, job.row_bytes);
    const int64_t ahead = fetch_rows.distance();
    // A write that the next key repeats is left out.
    const auto wins = [&](int64_t i) INLINE_LAMBDA {
      return i + 1 == keys.count || keys.id(i + 1) != keys.id(i);
    };
    for (int64_t i = 0; i < keys.count; ++i) {
      if (i + ahead < keys.count && wins(i + ahead)) {
        fetch_table(keys.id(i + ahead));
        fetch_rows(keys.position(i + ahead));
      }
      if (wins(i))
        copy(job.table + keys.id(i) * job.row_bytes, job.rows + keys.position(i) * job.row_bytes);
    }
  });
}

void ZeroUnnamedRows(char* table, int64_t row_bytes, int64_t row, int64_t end_row,
                     const Keys& keys) {
  for (int64_t i = 0; i <= keys.count; ++i) {
    const int64_t named = i < keys.count ? keys.id(i) : end_row;
    for (char *to = table + row * row_bytes, *end = table + named * row_bytes; to < end;
         to += kVectorBytes) {
      Stream(to, Vector<char>{});
    }
    row = named + 1;
  }
  FinishStreaming();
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

void KERNEL_LEVEL::ListCopies(Kernels& kernels) {
  kernels.copy_rows = CopyRows;
  kernels.widen = WidenHalves;
  kernels.narrow = NarrowHalves;
  kernels.take_rows = TakeRows;
  kernels.put_rows = PutRows;
  kernels.put_keyed = PutKeyed;
  kernels.zero_unnamed_rows = ZeroUnnamedRows;
}

}  // namespace jax_aclnn
