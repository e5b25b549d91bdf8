// Scratch space, and the fastest way to fill a large result.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "core/buffer.h"
#include "host/parallel.h"

namespace jax_aclnn {

// A smaller block need not contain a whole aligned 2 MiB page.
constexpr int64_t kHugePageThreshold = 4 << 20;

bool HugePagesEnabled();
void EnableHugePages(bool enabled);

// Call before first writing a block. Faulting in small pages can cost more than the kernel.
void AdviseHugePages(void* data, int64_t bytes);

// XLA takes all the temporaries of a program from malloc as one block, and past 32 MiB glibc maps
// that anew on every call. If `result` is not yet in memory, this advises huge pages for its whole
// block, and for nothing beside it. `all_bytes` counts all the results of its call.
void AdviseBlockAround(const Buffer& result, int64_t all_bytes);

// For a table or a state that lives on from step to step, and is read at random. Moves it to huge
// pages, which takes up to a second for each GB the first time, and saves most page walks after.
// It leaves pages that a forked process shares, and does nothing if Linux has huge pages off.
void MoveToHugePages(const Buffer& array);

// Whether a result is so large that its stores should bypass the cache.
bool IsWorthStreaming(int64_t bytes);

// Advises huge pages, and returns IsWorthStreaming().
bool PrepareResult(char* data, int64_t bytes);
inline bool PrepareResult(const Buffer& result) {
  return PrepareResult(result.data, result.bytes());
}

void FillZero(const Workers& workers, char* data, int64_t bytes);

// Gives `result` the value of `initial`, unless it is the same memory, or zeros if there is none.
void Initialize(const Workers& workers, const Buffer& result, const std::optional<Buffer>& initial);

// Uninitialised, and aligned to a cache line.
template <typename T = char>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(count > 0 ? static_cast<T*>(operator new(count * sizeof(T), kAlignment)) : nullptr) {
    AdviseHugePages(get(), count * sizeof(T));
  }

  T* get() const { return data_.get(); }
  T& operator[](int64_t i) const { return get()[i]; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace jax_aclnn
