#include "cpu/simd.h"

#include <atomic>
#include <stdexcept>

namespace jax_aclnn {
namespace {

struct Level {
  const char* name;
  Kernels kernels;
};

Level LevelOf(const char* name, void (*list)(Kernels&)) {
  Level level = {name, {}};
  baseline::ListKernels(level.kernels);
  list(level.kernels);
  return level;
}

const std::vector<Level>& Levels() {
  static const auto* levels = [] {
    auto* found = new std::vector<Level>{LevelOf("baseline", baseline::ListKernels)};
#if defined(HAS_AVX2_KERNELS)
    // F16C, which this level uses too, is older than AVX2 on every make of processor.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found->push_back(LevelOf("avx2", avx2::ListKernels));
    }
#endif
#if defined(HAS_AVX512_KERNELS)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found->push_back(LevelOf("avx512", avx512::ListKernels));
    }
#endif
    return found;
  }();
  return *levels;
}

std::atomic<const Level*>& Active() {
  static std::atomic<const Level*> active = &Levels().back();
  return active;
}

}  // namespace

std::vector<std::string> SimdLevels() {
  std::vector<std::string> names;
  for (const Level& level : Levels()) names.push_back(level.name);
  return names;
}

std::string SimdLevel() { return Active().load()->name; }

void SetSimdLevel(const std::string& name) {
  for (const Level& level : Levels()) {
    if (name == level.name) return Active().store(&level);
  }
  throw std::invalid_argument("this machine cannot run the SIMD level " + name);
}

const Kernels& ActiveKernels() { return Active().load()->kernels; }

}  // namespace jax_aclnn
