#include "host/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace jax_aclnn {
namespace {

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

#if defined(__linux__)
using Clock = std::chrono::steady_clock;

constexpr uintptr_t kHugePage = 2 << 20;

// A file of /proc or /sys. If it cannot be opened, every read gives nothing.
class SystemFile {
 public:
  explicit SystemFile(const char* path) : descriptor_(open(path, O_RDONLY | O_CLOEXEC)) {}
  SystemFile(const SystemFile&) = delete;
  ~SystemFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  size_t Read(void* to, size_t bytes, off_t offset) const {
    return std::max<ssize_t>(pread(descriptor_, to, bytes, offset), 0);
  }

  // A setting's file lists the choices, and has the one in force in brackets.
  bool Says(const char* choice) const {
    char text[128] = {};
    Read(text, sizeof(text) - 1, 0);
    return std::strstr(text, choice);
  }

 private:
  const int descriptor_;
};

// MADV_COLLAPSE ignores the administrator's setting, so we read it ourselves. From Linux 6.8 on,
// each size of page has a setting that overrides the general one, unless it says "inherit".
bool SystemAllowsHugePages() {
  const auto allows = [](const SystemFile& file) {
    return file.Says("[always]") || file.Says("[madvise]");
  };
  const SystemFile general("/sys/kernel/mm/transparent_hugepage/enabled");
  const SystemFile of_size("/sys/kernel/mm/transparent_hugepage/hugepages-2048kB/enabled");
  return !of_size.Says("[never]") && (allows(of_size) || allows(general));
}

struct AddressRange {
  uintptr_t begin, end;
};

// Returns the stretches of whole huge pages in `range` that no other process maps. Moving a page
// that a forked child shares would give this process a copy of its own.
std::vector<AddressRange> UnsharedParts(AddressRange range) {
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62, kExclusive = uint64_t{1} << 56;
  const auto may_be_shared = [](uint64_t page) {
    return (page & kPresentOrSwapped) && !(page & kExclusive);
  };
  const SystemFile page_map("/proc/self/pagemap");
  std::vector<uint64_t> pages(kHugePage / getpagesize());
  const size_t bytes = pages.size() * sizeof(uint64_t);
  std::vector<AddressRange> parts;
  for (uintptr_t at = range.begin; at < range.end; at += kHugePage) {
    if (page_map.Read(pages.data(), bytes, at / kHugePage * bytes) != bytes) break;
    if (std::ranges::any_of(pages, may_be_shared)) continue;
    if (parts.empty() || parts.back().end != at) parts.push_back({at, at});
    parts.back().end += kHugePage;
  }
  return parts;
}

// glibc gives each large block a mapping of its own, which starts with two words: 0, and its size
// plus 2. Returns the first such block that starts at one of `pages` and holds `inner`. Linux does
// the reading, because another thread may unmap a page that is not ours at any time.
std::optional<AddressRange> BlockAmong(const std::vector<uintptr_t>& pages, AddressRange inner) {
  std::vector<std::array<size_t, 2>> headers(pages.size());
  std::vector<iovec> from;
  for (uintptr_t page : pages) from.push_back({reinterpret_cast<void*>(page), sizeof(headers[0])});
  const iovec to{headers.data(), headers.size() * sizeof(headers[0])};
  process_vm_readv(getpid(), &to, 1, from.data(), from.size(), 0);  // What it cannot read stays 0.
  for (size_t i = 0; i < pages.size(); ++i) {
    const size_t size = headers[i][1] - 2;
    if (headers[i][0] == 0 && size % getpagesize() == 0 && size >= inner.end - pages[i] &&
        msync(from[i].iov_base, size, MS_ASYNC) == 0) {  // This only asks if all of it is mapped.
      return AddressRange{pages[i], pages[i] + size};
    }
  }
  return std::nullopt;
}

// Looks for that header on the pages that are in memory, from `inner` down to `reach` bytes below.
std::optional<AddressRange> FindBlock(AddressRange inner, uintptr_t reach) {
  const uintptr_t page = getpagesize(), top = (inner.begin / page + 1) * page;
  unsigned char present[512];
  for (uintptr_t end = top, batch = sizeof(present); batch > 0 && top - end < reach;) {
    if (mincore(reinterpret_cast<void*>(end - batch * page), batch * page, present) != 0) {
      batch /= 2;  // It has passed the start of the mapping.
      continue;
    }
    std::vector<uintptr_t> pages;
    for (uintptr_t i = batch; i-- > 0;) {
      end -= page;
      if (present[i] & 1) pages.push_back(end);
    }
    if (const auto block = BlockAmong(pages, inner)) return block;
  }
  return std::nullopt;
}
#endif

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

// A result has the same place in its block on every call, so the last distance is tried first.
// Under another allocator every search fails, and then searches get a hundredth of the time.
void AdviseBlockAround([[maybe_unused]] const Buffer& result, [[maybe_unused]] int64_t all_bytes) {
#if defined(__linux__)
  constexpr uintptr_t kReach = 32;  // A search covers this many times `all_bytes`.
  static struct {
    std::atomic<uintptr_t> distance;
    std::atomic<Clock::time_point> next_search;
  } by_size[251];
  const uintptr_t begin = reinterpret_cast<uintptr_t>(result.data), page = getpagesize();
  const AddressRange inner{begin, begin + result.bytes()};
  void* const middle = reinterpret_cast<void*>((begin + result.bytes() / 2) / page * page);
  unsigned char present;
  if (!huge_pages_enabled || mincore(middle, page, &present) != 0 || present & 1) return;
  auto& known = by_size[all_bytes % std::size(by_size)];
  auto block = BlockAmong({(begin - known.distance) / page * page}, inner);
  if (const auto start = Clock::now(); !block && start >= known.next_search.load()) {
    block = FindBlock(inner, kReach * all_bytes);
    if (!block) known.next_search = start + 100 * (Clock::now() - start);
  }
  if (!block) return;
  known.distance = begin - block->begin;
  AdviseHugePages(reinterpret_cast<void*>(block->begin), block->end - block->begin);
#endif
}

// An array that has been freed may have left its address to another, so each address is tried again
// now and then. So is an array whose pages a child shared, since the child may have ended. A try is
// quick if the pages are huge already, and the next one comes later if it was slow.
void MoveToHugePages([[maybe_unused]] const Buffer& array) {
#if defined(__linux__)
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1 on. Older headers lack it.
  if (array.bytes() < kHugePageThreshold || !huge_pages_enabled) return;
  static auto& mutex = *new std::mutex;
  static auto& next_tries = *new std::map<const char*, Clock::time_point>;
  const auto start = Clock::now();
  std::unique_lock lock(mutex);
  if (next_tries[array.data] > start) return;
  std::erase_if(next_tries, [&](const auto& entry) { return entry.second <= start; });
  lock.unlock();
  const uintptr_t address = reinterpret_cast<uintptr_t>(array.data);
  const AddressRange whole{(address + kHugePage - 1) / kHugePage * kHugePage,
                           (address + array.bytes()) / kHugePage * kHugePage};
  const auto parts = SystemAllowsHugePages() ? UnsharedParts(whole) : std::vector<AddressRange>();
  const auto searched = Clock::now();
  for (const auto [begin, end] : parts) {
    // A Linux that cannot collapse pages at once takes this advice in the background.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
    madvise(reinterpret_cast<void*>(begin), end - begin, kCollapse);
  }
  const auto end = Clock::now();
  lock.lock();
  next_tries[array.data] =
      end + std::max<Clock::duration>(
                {200 * (searched - start), 20 * (end - searched), std::chrono::seconds(1)});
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
