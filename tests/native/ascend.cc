// Runs the Ascend handlers against the simulator in tests/doubles/cann_simulator.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "ascend/runtime/device.h"
#include "example.h"

namespace jax_aclnn::test {
namespace {

const Array& OperandOf(const Example& example, const std::string& name) {
  for (const auto& [own, array] : example.operands) {
    if (own == name) return array;
  }
  Fail("no operand " + name + " in " + example.Describe());
}

}  // namespace

void UseSimulator(const std::string& root) {
  setenv("ASCEND_HOME_PATH", root.c_str(), /*overwrite=*/1);
}

bool AscendTakes(const std::string& handler, const Example& example) {
  if (handler == "scatter") return example.texts.at("reduce") == "last";
  if (handler == "embedding_bag") {
    return example.texts.at("mode") != "argmax" && example.texts.at("mode") != "pick" &&
           Widened(OperandOf(example, "table").dtype) == Dtype::kFloat32;
  }
  if (!handler.starts_with("lerp")) return true;
  const Array& result = example.expected[0].second;
  for (size_t i = 0; i < result.shape.size(); ++i) {
    const auto spans = [&](const auto& operand) {
      return operand.second.shape[i] == result.shape[i];
    };
    if (std::none_of(example.operands.begin(), example.operands.end(), spans)) return false;
  }
  return Widened(result.dtype) == Dtype::kFloat32 &&
         (handler == "lerp" || OperandOf(example, "start").shape == result.shape);
}

// aclnn has its own formula for lerp, and its own order for these sums.
bool RoundsDifferentlyOnAscend(const std::string& handler) {
  return handler.starts_with("lerp") || handler == "index_add" || handler == "embedding_bag";
}

void CheckSimulatorIsClean(const std::string& root) {
  ascend::CloseDevice();
  void* const core = dlopen((root + "/simulator/core.so").c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!core) Fail("the handlers never loaded the simulator at " + root);
  const auto report = reinterpret_cast<const char* (*)(const char*)>(dlsym(core, "cannsim_report"));
  if (!report) Fail("the simulator gives no reports");
  if (const std::string violations = report("violations"); !violations.empty()) Fail(violations);
  std::istringstream handles(report("handles"));
  std::string kind;
  for (int64_t live; handles >> kind >> live;) {
    if (live != 0) Fail("a handle was never released: " + kind);
  }
}

}  // namespace jax_aclnn::test
