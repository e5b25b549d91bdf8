// Keeps device memory between calls, because aclrtMalloc is slow.
#pragma once

#include <cstdint>
#include <list>

#include "ascend/runtime/cann.h"
#include "ascend/runtime/owner.h"

namespace jax_aclnn::ascend {

// Not thread-safe. The calling thread must have the device's context.
class MemoryPool {
 public:
  static constexpr int64_t kMostIdleBytes = int64_t{1} << 30;

  explicit MemoryPool(const Cann& cann) : cann_(cann) {}
  MemoryPool(const MemoryPool&) = delete;

  // Uninitialised memory, which returns here when `owner` releases it. No queued work may be using
  // it by then.
  void* Lend(int64_t bytes, Owner& owner);

  // Frees idle blocks, the oldest first, until at most `bytes` are left.
  void Trim(int64_t bytes);

 private:
  struct Block {
    void* data;
    int64_t bytes;
  };

  Block Take(int64_t bytes);
  void Return(Block block);

  const Cann& cann_;
  std::list<Block> idle_;  // The most recently used comes first.
  int64_t idle_bytes_ = 0;
};

}  // namespace jax_aclnn::ascend
