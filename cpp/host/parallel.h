// A parallel loop on threads that belong to someone else.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

namespace jax_aclnn {

using LoopBody = std::function<void(int64_t begin, int64_t end)>;

class Workers {
 public:
  // How many threads may work at once, the calling one included.
  virtual int64_t threads() const = 0;
  // The task may start at any later time, even after the handler has returned.
  virtual void Schedule(std::function<void()> task) const = 0;
  // Runs each chunk of [0, count) once, on `threads` threads. ParallelFor() is the way to call it.
  virtual void RunChunks(int64_t count, int64_t chunk_size, int64_t threads,
                         const LoopBody& body) const;

 protected:
  ~Workers() = default;
};

// This runs work inside a loop that is parallel already.
const Workers& CallingThread();

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Waking a thread takes about as long as moving this much memory, so no chunk moves less.
constexpr int64_t kChunkBytes = 256 << 10;

// How many items make a chunk, if each moves `item_bytes`.
constexpr int64_t GrainFor(int64_t item_bytes) {
  return CeilDiv(kChunkBytes, std::max<int64_t>(item_bytes, 1));
}

void RunInParallel(const Workers& workers, int64_t count, int64_t grain, const LoopBody& body);

// Calls body(begin, end) on ranges that tile [0, count) and start at multiples of `grain`, and
// rethrows the first exception. The caller works too and waits only for ranges that have started,
// so this cannot deadlock on a worker of the same pool.
template <typename Body>
void ParallelFor(const Workers& workers, int64_t count, int64_t grain, const Body& body) {
  if (count >= 2 * grain && workers.threads() > 1) {
    RunInParallel(workers, count, grain, std::cref(body));
  } else if (count > 0) {
    body(int64_t{0}, count);
  }
}

// The same threads, but at most `limit` of them.
class FewerWorkers final : public Workers {
 public:
  FewerWorkers(const Workers& all, int64_t limit)
      : all_(all), threads_(std::clamp<int64_t>(limit, 1, all.threads())) {}

  int64_t threads() const override { return threads_; }
  void Schedule(std::function<void()> task) const override { all_.Schedule(std::move(task)); }
  void RunChunks(int64_t count, int64_t chunk_size, int64_t threads,
                 const LoopBody& body) const override {
    all_.RunChunks(count, chunk_size, threads, body);
  }

 private:
  const Workers& all_;
  const int64_t threads_;
};

// Calls body(i) for each i in [0, count).
template <typename Body>
void ParallelForEach(const Workers& workers, int64_t count, const Body& body) {
  ParallelFor(workers, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

}  // namespace jax_aclnn
