#include "host/projection.h"

#if defined(HAS_PROJECTION)

#include <atomic>
#include <ctime>
#include <vector>

namespace jax_aclnn {
namespace {

std::atomic<int64_t> imaginary_threads = 0, saved_nanoseconds = 0;

// This thread's own time, which other processes do not disturb. It skips what has been saved, so
// that a loop within a chunk counts as parallel too.
int64_t ProjectedNanoseconds() {
  timespec now = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec - saved_nanoseconds;
}

class ImaginaryThreads final : public Workers {
  int64_t threads() const override { return std::max<int64_t>(imaginary_threads, 1); }
  void Schedule(std::function<void()> task) const override { task(); }

  void RunChunks(int64_t count, int64_t chunk_size, int64_t threads,
                 const LoopBody& body) const override {
    std::vector<int64_t> loads(threads);
    const int64_t start = ProjectedNanoseconds();
    for (int64_t begin = 0; begin < count; begin += chunk_size) {
      const int64_t before = ProjectedNanoseconds();
      body(begin, std::min(begin + chunk_size, count));
      *std::min_element(loads.begin(), loads.end()) += ProjectedNanoseconds() - before;
    }
    saved_nanoseconds +=
        ProjectedNanoseconds() - start - *std::max_element(loads.begin(), loads.end());
  }
};

}  // namespace

void ProjectOntoThreads(int64_t threads) { imaginary_threads = threads; }

const Workers* ProjectedWorkers() {
  static const ImaginaryThreads workers;
  return imaginary_threads > 0 ? &workers : nullptr;
}

double TakeProjectedSavings() { return 1e-9 * saved_nanoseconds.exchange(0); }

}  // namespace jax_aclnn

#endif
