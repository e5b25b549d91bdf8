// A library of NVIDIA's, loaded on first use, so that building needs no CUDA toolkit.
#pragma once

#include <dlfcn.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

namespace jax_aclnn::cuda {

// An entry point that returns a status.
template <typename... Arguments>
struct Entry {
  Entry(void* library, const char* name)
      : name(name), call(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))) {
    if (!call) throw std::runtime_error(std::string("the CUDA libraries are too old for ") + name);
  }

  const char* name;
  int (*call)(Arguments...);
};

// `Api` is an aggregate whose first member is the library's handle.
template <typename Api>
class LazyLibrary {
 public:
  // Whatever was loaded before stays in memory, for calls that are using it.
  // A companion is loaded first, for a library that would not find it by itself.
  void SetPath(std::string path, std::string companion = "") {
    const std::lock_guard lock(mutex_);
    path_ = std::move(path);
    companion_ = std::move(companion);
    api_ = nullptr;
  }

  Api& Get() {
    const std::lock_guard lock(mutex_);
    if (api_) return *api_;
    if (!companion_.empty()) dlopen(companion_.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* const library = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(std::string(Api::kMissing) + ": " + dlerror());
    return *(api_ = new Api{library});
  }

 private:
  std::mutex mutex_;
  std::string path_, companion_;
  Api* api_ = nullptr;
};

}  // namespace jax_aclnn::cuda
