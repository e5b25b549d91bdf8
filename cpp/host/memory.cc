#include "host/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace jax_aclnn {
namespace {

// A smaller block need not contain a whole aligned 2 MiB page.
constexpr int64_t kHugePageThreshold = 4 << 20;
// With its inputs, a result this large overflows a usual last-level cache before it is next read.
constexpr int64_t kStreamThreshold = 16 << 20;

std::atomic<bool> huge_pages_enabled = true;

// Copies `from`, or zeros if that is null.
void Fill(const Workers& workers, char* to, const char* from, int64_t bytes) {
  [[maybe_unused]] const bool stream = PrepareResult(to, bytes);
  ParallelFor(workers, bytes, kChunkBytes, [&, to, from](int64_t i, int64_t end) {
#if defined(__SSE2__)
    constexpr int64_t kStep = sizeof(__m128i);
    if (stream && reinterpret_cast<uintptr_t>(to + i) % kStep == 0) {
      const auto target = [&] { return reinterpret_cast<__m128i*>(to + i); };
      for (; from && i + kStep <= end; i += kStep) {
        _mm_stream_si128(target(), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
      }
      for (; i + kStep <= end; i += kStep) _mm_stream_si128(target(), _mm_setzero_si128());
      _mm_sfence();
    }
#endif
    from ? std::memcpy(to + i, from + i, end - i) : std::memset(to + i, 0, end - i);
  });
}

}  // namespace

bool HugePagesEnabled() { return huge_pages_enabled; }
void EnableHugePages(bool enabled) { huge_pages_enabled = enabled; }

void AdviseHugePages([[maybe_unused]] void* data, int64_t bytes) {
  if (bytes < kHugePageThreshold || !huge_pages_enabled) return;
#if defined(MADV_HUGEPAGE)
  const uintptr_t into_page = reinterpret_cast<uintptr_t>(data) % getpagesize();
  // Only advice: a kernel that refuses it leaves the memory as it was.
  madvise(static_cast<char*>(data) - into_page, bytes + into_page, MADV_HUGEPAGE);
#endif
}

// An array that has been freed may have left its address to another, so each address is tried again
// now and then. That is quick if its pages are huge already, and is rare if it was slow.
void MoveToHugePages([[maybe_unused]] const Buffer& array) {
#if defined(__linux__)
  using Clock = std::chrono::steady_clock;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1 on. Older headers lack it.
  constexpr uintptr_t kHugePage = 2 << 20;
  if (array.bytes() < kHugePageThreshold || !huge_pages_enabled) return;
  static auto& mutex = *new std::mutex;
  static auto& next_tries = *new std::map<const char*, Clock::time_point>;
  const auto start = Clock::now();
  std::unique_lock lock(mutex);
  if (next_tries[array.data] > start) return;
  std::erase_if(next_tries, [&](const auto& entry) { return entry.second <= start; });
  lock.unlock();
  AdviseHugePages(array.data, array.bytes());  // An older Linux then moves it in the background.
  const uintptr_t address = reinterpret_cast<uintptr_t>(array.data);
  const uintptr_t first = CeilDiv(address, kHugePage) * kHugePage;
  madvise(reinterpret_cast<void*>(first), (address + array.bytes() - first) / kHugePage * kHugePage,
          kCollapse);
  const auto end = Clock::now();
  lock.lock();
  next_tries[array.data] =
      end + std::max<Clock::duration>(20 * (end - start), std::chrono::seconds(1));
#endif
}

bool IsWorthStreaming(int64_t bytes) { return bytes >= kStreamThreshold; }

bool PrepareResult(char* data, int64_t bytes) {
  AdviseHugePages(data, bytes);
  return IsWorthStreaming(bytes);
}

void FillZero(const Workers& workers, char* data, int64_t bytes) {
  Fill(workers, data, nullptr, bytes);
}

void Initialize(const Workers& workers, const Buffer& result,
                const std::optional<Buffer>& initial) {
  if (!initial) return FillZero(workers, result.data, result.bytes());
  if (initial->data != result.data) Fill(workers, result.data, initial->data, result.bytes());
}

}  // namespace jax_aclnn
