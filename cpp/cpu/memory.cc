#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "cpu/simd.h"

namespace jax_aclnn {
namespace {

// A smaller block need not contain a whole aligned 2 MiB page.
constexpr int64_t kHugePageThreshold = 4 << 20;
// With its inputs, a result this large overflows a usual last-level cache before it is next read.
constexpr int64_t kStreamThreshold = 16 << 20;

std::atomic<bool> huge_pages_enabled = true;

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

bool IsWorthStreaming(int64_t bytes) { return bytes >= kStreamThreshold; }

bool PrepareResult(char* data, int64_t bytes) {
  AdviseHugePages(data, bytes);
  return IsWorthStreaming(bytes);
}

void FillZero(const Workers& workers, char* data, int64_t bytes) {
  const bool stream = PrepareResult(data, bytes);
  ParallelFor(workers, bytes, kChunkBytes, [&](int64_t begin, int64_t end) {
    ActiveKernels().fill_zero(data + begin, end - begin, stream);
  });
}

void Initialize(const Workers& workers, const Buffer& result,
                const std::optional<Buffer>& initial) {
  if (!initial) return FillZero(workers, result.data, result.bytes());
  if (initial->data == result.data) return;
  const bool stream = PrepareResult(result);
  ParallelFor(workers, result.bytes(), kChunkBytes, [&](int64_t begin, int64_t end) {
    ActiveKernels().copy_rows(
        {result.data + begin, initial->data + begin, 1, end - begin, 0, 0, stream});
  });
}

}  // namespace jax_aclnn
