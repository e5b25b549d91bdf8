// The few calls that we make to the CUDA driver. Each throws if the driver fails.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace jax_aclnn::cuda {

void SetDriverPath(std::string path);

// The GPUs and the compiler. Throws, with the reason, if kernels cannot run on them all.
std::string DescribeDevices();

struct Driver;

// Stands for a source: the attribute "kernel" of a launch, and whether it is aligned.
using KernelKey = std::pair<int64_t, bool>;

// One of XLA's streams. XLA keeps its context current on this thread while a handler runs.
class Stream {
 public:
  explicit Stream(void* handle);

  // The function "Kernel" of a source, which is written, compiled and loaded only on first use.
  void* Kernel(KernelKey key, const std::function<std::string()>& source) const;
  void Launch(void* kernel, std::array<unsigned, 3> grid, std::array<unsigned, 3> block,
              void** arguments) const;
  void Clear(char* data, int64_t bytes) const;
  void Copy(char* to, const char* from, int64_t bytes) const;
  // Waits for all the work so far.
  void Read(char* host, const char* device, int64_t bytes) const;

 private:
  Driver& driver_;
  void* const handle_;
  void* context_ = nullptr;
};

}  // namespace jax_aclnn::cuda
