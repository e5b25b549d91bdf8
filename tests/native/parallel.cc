// The parallel loop, on pools that are prompt, busy with the loop's own callers, or late.
#include <atomic>
#include <cstdio>

#include "example.h"
#include "pool.h"

namespace jax_aclnn::test {
namespace {

// Starts no task until it is destroyed, which is after the loop has returned, and runs out of
// memory before it has one for each thread.
class LateWorkers final : public Workers {
 public:
  ~LateWorkers() {
    for (const auto& task : tasks_) task();
  }
  int64_t threads() const override { return 7; }
  void Schedule(std::function<void()> task) const override {
    if (tasks_.size() == 4) throw std::bad_alloc();
    tasks_.push_back(std::move(task));
  }

 private:
  mutable std::vector<std::function<void()>> tasks_;
};

void CheckTiling(const Workers& workers, int64_t count, int64_t grain) {
  std::vector<int> visits(count);  // Not atomic, so that ThreadSanitizer sees a missing barrier.
  ParallelFor(workers, count, grain, [&](int64_t begin, int64_t end) {
    if (begin % grain != 0 || begin >= end || end > count) Fail("a range is out of place");
    for (int64_t i = begin; i < end; ++i) ++visits[i];
    std::this_thread::yield();
  });
  if (visits != std::vector<int>(count, 1)) Fail("the ranges do not tile the loop");
}

void CheckFailure(const Workers& workers, int64_t failing) {
  std::atomic<int> running = 0;
  try {
    ParallelForEach(workers, 100, [&](int64_t i) {
      if (i % 50 == failing) throw i;
      ++running;
      std::this_thread::yield();
      --running;
    });
  } catch (int64_t) {
    if (running != 0) Fail("the loop threw while a range was still running");
    return;
  }
  Fail("an exception was lost");
}

}  // namespace

void CheckParallelLoop() {
  for (const Pool& pool : Pools()) {
    for (const int64_t count : {0, 1, 2, 3, 13, 14, 15, 64, 129, 5000}) {
      for (const int64_t grain : {1, 2, 7, 1000}) CheckTiling(pool, count, grain);
    }
    for (const int64_t failing : {0, 17, 49}) CheckFailure(pool, failing);
    ParallelForEach(pool, 2 * pool.threads(), [&](int64_t) { CheckTiling(pool, 20, 1); });
  }
  CheckTiling(LateWorkers(), 100, 3);
  CheckFailure(LateWorkers(), 17);
  std::puts("parallel loop: passed");
}

}  // namespace jax_aclnn::test
