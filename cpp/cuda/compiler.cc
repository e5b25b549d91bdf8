#include "cuda/compiler.h"

#include <iterator>
#include <memory>

#include "cuda/library.h"

namespace jax_aclnn::cuda {
namespace {

// kHeaderNames and kHeaderTexts, from CMakeLists.txt.
#include "kernel_headers.inc"

struct Nvrtc {
  static constexpr const char* kMissing =
      "NVRTC cannot be loaded, though jax[cuda12] and jax[cuda13] install it";

  template <typename... Parameters, typename... Arguments>
  void Call(const Entry<Parameters...>& entry, Arguments... arguments) const {
    if (const int status = entry.call(arguments...)) {
      throw std::runtime_error(entry.name + (" failed with status " + std::to_string(status)));
    }
  }

  std::string Fetch(const Entry<void*, size_t*>& size_of, const Entry<void*, char*>& get,
                    void* program) const {
    size_t size = 0;
    Call(size_of, program, &size);
    std::string bytes(size, 0);
    Call(get, program, bytes.data());
    return bytes;
  }

  void* library;
  Entry<int*, int*> version{library, "nvrtcVersion"};
  Entry<int*> count_architectures{library, "nvrtcGetNumSupportedArchs"},
      list_architectures{library, "nvrtcGetSupportedArchs"};
  Entry<void**, const char*, const char*, int, const char* const*, const char* const*> create{
      library, "nvrtcCreateProgram"};
  Entry<void*, int, const char* const*> compile{library, "nvrtcCompileProgram"};
  Entry<void*, size_t*> log_size{library, "nvrtcGetProgramLogSize"},
      cubin_size{library, "nvrtcGetCUBINSize"}, ptx_size{library, "nvrtcGetPTXSize"};
  Entry<void*, char*> log{library, "nvrtcGetProgramLog"}, cubin{library, "nvrtcGetCUBIN"},
      ptx{library, "nvrtcGetPTX"};
  Entry<void**> destroy{library, "nvrtcDestroyProgram"};

  std::mutex mutex{};
  std::map<std::pair<int, std::string>, std::string> images{};
  bool works = false;
};

LazyLibrary<Nvrtc> lazy_nvrtc;

std::string CompileAnew(const Nvrtc& nvrtc, const std::string& source, int architecture) {
  const int target = TargetFor(architecture);
  const bool is_native = target == architecture;
  const std::string target_option =
      (is_native ? "--gpu-architecture=sm_" : "--gpu-architecture=compute_") +
      std::to_string(target);
  // Without fused multiply-add, every device and the emulator give the same bits.
  const char* const options[] = {target_option.c_str(), "--std=c++20",
                                 "--device-as-default-execution-space", "--fmad=false"};
  void* program = nullptr;
  nvrtc.Call(nvrtc.create, &program, source.c_str(), "jax_aclnn.cu",
             static_cast<int>(std::size(kHeaderNames)), kHeaderTexts, kHeaderNames);
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, nvrtc.destroy.call);
  if (const int status = nvrtc.compile.call(program, std::size(options), options)) {
    throw std::runtime_error("nvrtcCompileProgram failed with status " + std::to_string(status) +
                             ": " + nvrtc.Fetch(nvrtc.log_size, nvrtc.log, program).c_str());
  }
  return is_native ? nvrtc.Fetch(nvrtc.cubin_size, nvrtc.cubin, program)
                   : nvrtc.Fetch(nvrtc.ptx_size, nvrtc.ptx, program);
}

}  // namespace

void SetCompilerPath(std::string path, std::string builtins) {
  lazy_nvrtc.SetPath(std::move(path), std::move(builtins));
}

void TryCompiler(int architecture) {
  Nvrtc& nvrtc = lazy_nvrtc.Get();
  const std::lock_guard lock(nvrtc.mutex);
  if (nvrtc.works) return;
  CompileAnew(nvrtc, "extern \"C\" __global__ void __launch_bounds__(256) Kernel(float*) {}\n",
              architecture);
  nvrtc.works = true;
}

std::string CompilerVersion() {
  const Nvrtc& nvrtc = lazy_nvrtc.Get();
  int major = 0, minor = 0;
  nvrtc.Call(nvrtc.version, &major, &minor);
  return "NVRTC " + std::to_string(major) + "." + std::to_string(minor);
}

std::vector<int> CompilerArchitectures() {
  const Nvrtc& nvrtc = lazy_nvrtc.Get();
  int count = 0;
  nvrtc.Call(nvrtc.count_architectures, &count);
  std::vector<int> architectures(count);
  nvrtc.Call(nvrtc.list_architectures, architectures.data());
  return architectures;
}

int TargetFor(int architecture) {
  int target = 0;
  for (const int known : CompilerArchitectures()) {
    if (target < known && known <= architecture) target = known;
  }
  if (target > 0) return target;
  throw std::runtime_error("the GPU, sm_" + std::to_string(architecture) + ", is too old for " +
                           CompilerVersion());
}

const std::string& Compile(const std::string& source, int architecture) {
  Nvrtc& nvrtc = lazy_nvrtc.Get();
  const std::lock_guard lock(nvrtc.mutex);
  std::string& image = nvrtc.images[{architecture, source}];
  if (image.empty()) image = CompileAnew(nvrtc, source, architecture);
  return image;
}

std::set<std::string> CompiledSources() {
  Nvrtc& nvrtc = lazy_nvrtc.Get();
  const std::lock_guard lock(nvrtc.mutex);
  std::set<std::string> sources;
  for (const auto& [key, image] : nvrtc.images) sources.insert(key.second);
  return sources;
}

std::map<std::string, std::string> KernelHeaders() {
  std::map<std::string, std::string> headers;
  for (size_t i = 0; i < std::size(kHeaderNames); ++i) headers[kHeaderNames[i]] = kHeaderTexts[i];
  return headers;
}

}  // namespace jax_aclnn::cuda
