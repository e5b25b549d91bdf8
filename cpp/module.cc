// The extension jax_aclnn._native: the back ends' handlers, and the settings that they read.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <iterator>
#include <string>
#include <utility>

#include "ascend/handlers.h"
#include "ascend/runtime/device.h"
#include "binding/cuda.h"
#include "binding/host.h"
#include "cpu/handlers.h"
#include "cpu/simd.h"
#include "cuda/compiler.h"
#include "cuda/driver.h"
#include "host/memory.h"
#include "host/projection.h"

namespace jax_aclnn {
namespace {

namespace py = pybind11;

void Add(py::dict& handlers, const std::string& name, XLA_FFI_Handler* entry_point) {
  handlers[py::str(name)] = py::capsule(reinterpret_cast<void*>(entry_point));
}

template <const auto& kTable>
void AddHostHandlers(py::dict& handlers, const std::string& suffix) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (Add(handlers, kTable[kIndex].name + suffix, &XlaEntryPoint<kTable[kIndex].run>), ...);
  }(std::make_index_sequence<std::size(kTable)>());
}

py::dict Handlers() {
  py::dict handlers;
  AddHostHandlers<cpu::kHandlers>(handlers, "");
  AddHostHandlers<ascend::kHandlers>(handlers, "_ascend");
  return handlers;
}

py::dict CudaHandlers() {
  py::dict handlers;
  py::dict stages;
  Add(stages, "initialize", CudaLoadEntryPoint);
  Add(stages, "execute", CudaLaunchEntryPoint);
  handlers["launch_cuda"] = stages;
  Add(handlers, "report_cuda", CudaReportEntryPoint);
  return handlers;
}

py::bytes CompileCuda(const std::string& source, int architecture) {
  return cuda::Compile(source, architecture);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("FFI_VERSION") = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", Handlers);
  module.def("simd_levels", SimdLevels);
  module.def("simd_level", SimdLevel);
  module.def("set_simd_level", SetSimdLevel);
  module.def("huge_pages", HugePagesEnabled);
  module.def("set_huge_pages", EnableHugePages);
#if defined(HAS_PROJECTION)
  module.def("project_onto_threads", ProjectOntoThreads);
  module.def("take_projected_savings", TakeProjectedSavings);
#endif

  module.def("cuda_handlers", CudaHandlers);
  module.def("set_cuda_driver", cuda::SetDriverPath);
  module.def("set_cuda_compiler", cuda::SetCompilerPath, py::arg("path"), py::arg("builtins") = "");
  module.def("describe_cuda", cuda::DescribeDevices);
  module.def("cuda_headers", cuda::KernelHeaders);
  module.def("cuda_architectures", cuda::CompilerArchitectures);
  module.def("cuda_sources", cuda::CompiledSources);
  module.def("compile_cuda", CompileCuda);

  // These wait for any call that is using the device.
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("describe_ascend", ascend::DescribeDevice, without_gil);
  module.def("open_ascend", ascend::OpenDevice, without_gil);
  module.def("close_ascend", ascend::CloseDevice, without_gil);
  Py_AtExit(ascend::FinalizeCann);  // After the `atexit` hooks of other users of CANN.
}

}  // namespace jax_aclnn
