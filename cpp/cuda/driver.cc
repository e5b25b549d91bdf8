#include "cuda/driver.h"

#include <map>
#include <shared_mutex>

#include "cuda/compiler.h"
#include "cuda/library.h"

namespace jax_aclnn::cuda {

struct Driver {
  static constexpr const char* kMissing = "NVIDIA's driver cannot be loaded";

  template <typename... Parameters, typename... Arguments>
  void Call(const Entry<Parameters...>& entry, Arguments... arguments) const {
    Check(entry.name, entry.call(arguments...));
  }

  void Check(const char* name, int status) const {
    if (status == 0) return;
    const char* error = nullptr;
    error_name.call(status, &error);
    throw std::runtime_error(std::string(name) + " failed with " +
                             (error ? error : "status " + std::to_string(status)));
  }

  int ArchitectureOf(int device) const {
    constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;
    int major = 0, minor = 0;
    Call(attribute, &major, kCapabilityMajor, device);
    Call(attribute, &minor, kCapabilityMinor, device);
    return 10 * major + minor;
  }

  void* library;
  Entry<unsigned> init{library, "cuInit"};
  Entry<int, const char**> error_name{library, "cuGetErrorName"};
  Entry<int*> count_devices{library, "cuDeviceGetCount"}, current_device{library, "cuCtxGetDevice"},
      swap_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Entry<int*, int> device{library, "cuDeviceGet"};
  Entry<int*, int, int> attribute{library, "cuDeviceGetAttribute"};
  Entry<void**> current_context{library, "cuCtxGetCurrent"};
  Entry<void*> synchronize{library, "cuStreamSynchronize"};
  Entry<void**, const void*> load_module{library, "cuModuleLoadData"};
  Entry<void**, void*, const char*> find_function{library, "cuModuleGetFunction"};
  Entry<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
        void**>
      launch{library, "cuLaunchKernel"};
  Entry<char*, unsigned char, size_t, void*> fill{library, "cuMemsetD8Async"};
  Entry<char*, const char*, size_t, void*> copy_to_host{library, "cuMemcpyDtoHAsync_v2"},
      copy{library, "cuMemcpyDtoDAsync_v2"};

  std::shared_mutex mutex{};
  // By context and key. XLA keeps its contexts until the process ends.
  std::map<std::pair<void*, KernelKey>, void*> kernels{};
};

namespace {

LazyLibrary<Driver> lazy_driver;

// XLA may be capturing a graph, which forbids loading in its usual modes.
void* LoadKernel(const Driver& driver, const std::string& image) {
  constexpr int kRelaxedCapture = 2;
  int mode = kRelaxedCapture;
  driver.Call(driver.swap_capture_mode, &mode);
  void *module = nullptr, *kernel = nullptr;
  const int loaded = driver.load_module.call(&module, image.c_str());
  const int found = loaded == 0 ? driver.find_function.call(&kernel, module, "Kernel") : 0;
  driver.Call(driver.swap_capture_mode, &mode);
  driver.Check(driver.load_module.name, loaded);
  driver.Check(driver.find_function.name, found);
  return kernel;
}

}  // namespace

void SetDriverPath(std::string path) { lazy_driver.SetPath(std::move(path)); }

std::string DescribeDevices() {
  const Driver& driver = lazy_driver.Get();
  driver.Call(driver.init, 0u);
  int count = 0;
  driver.Call(driver.count_devices, &count);
  if (count == 0) throw std::runtime_error("the driver finds no GPU");
  std::string text = CompilerVersion();
  for (int ordinal = 0, device = 0; ordinal < count; ++ordinal) {
    driver.Call(driver.device, &device, ordinal);
    const int architecture = driver.ArchitectureOf(device);
    text += ", sm_" + std::to_string(architecture);
    if (TargetFor(architecture) != architecture) text += " through PTX";
    TryCompiler(architecture);
  }
  return text;
}

Stream::Stream(void* handle) : driver_(lazy_driver.Get()), handle_(handle) {
  // Some drivers refuse to tell a stream's context during capture.
  driver_.Call(driver_.current_context, &context_);
}

void* Stream::Kernel(KernelKey key, const std::function<std::string()>& source) const {
  {
    const std::shared_lock lock(driver_.mutex);
    const auto found = driver_.kernels.find({context_, key});
    if (found != driver_.kernels.end()) return found->second;
  }
  // Loading may wait for this GPU, which may be in a collective with one that needs the lock.
  int device = 0;
  driver_.Call(driver_.current_device, &device);
  void* const loaded = LoadKernel(driver_, Compile(source(), driver_.ArchitectureOf(device)));
  const std::lock_guard lock(driver_.mutex);
  return driver_.kernels[{context_, key}] = loaded;
}

void Stream::Launch(void* kernel, std::array<unsigned, 3> grid, std::array<unsigned, 3> block,
                    void** arguments) const {
  driver_.Call(driver_.launch, kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2], 0u,
               handle_, arguments, nullptr);
}

void Stream::Clear(char* data, int64_t bytes) const {
  driver_.Call(driver_.fill, data, 0, bytes, handle_);
}

void Stream::Copy(char* to, const char* from, int64_t bytes) const {
  driver_.Call(driver_.copy, to, from, bytes, handle_);
}

void Stream::Read(char* host, const char* device, int64_t bytes) const {
  driver_.Call(driver_.copy_to_host, host, device, bytes, handle_);
  driver_.Call(driver_.synchronize, handle_);
}

}  // namespace jax_aclnn::cuda
