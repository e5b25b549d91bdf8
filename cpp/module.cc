// The extension jax_aclnn._native: the list of handlers, and the settings that they read.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ascend/device.h"
#include "ascend/handlers.h"
#include "cpu/handlers.h"
#include "cpu/memory.h"
#include "cpu/simd.h"
#include "ffi/xla.h"

namespace jax_aclnn {
namespace {

namespace py = pybind11;

template <Handler kHandler>
py::capsule Capsule() {
  return py::capsule(reinterpret_cast<void*>(&XlaEntryPoint<kHandler>));
}

py::dict Handlers() {
  py::dict handlers;
  handlers["embedding"] = Capsule<cpu::Embedding>();
  handlers["index_add"] = Capsule<cpu::IndexAdd>();
  handlers["gather"] = Capsule<cpu::Gather>();
  handlers["scatter_add"] = Capsule<cpu::ScatterAdd>();
  handlers["lerp"] = Capsule<cpu::Lerp>();
  handlers["lerp_inplace"] = Capsule<cpu::Lerp>();
  handlers["split"] = Capsule<cpu::Split>();
  handlers["concatenate"] = Capsule<cpu::Concatenate>();
  handlers["embedding_bag"] = Capsule<cpu::EmbeddingBag>();
  handlers["embedding_bag_backward"] = Capsule<cpu::EmbeddingBagBackward>();
  handlers["embedding_bag_dots"] = Capsule<cpu::EmbeddingBagDots>();
  handlers["check_index"] = Capsule<cpu::CheckIndex>();
  handlers["report"] = Capsule<cpu::Report>();
  handlers["after"] = Capsule<cpu::After>();
  handlers["sparse_add"] = Capsule<cpu::SparseAdd>();
  handlers["sparse_step"] = Capsule<cpu::SparseStep>();

  handlers["embedding_ascend"] = Capsule<ascend::Embedding>();
  handlers["index_add_ascend"] = Capsule<ascend::IndexAdd>();
  handlers["gather_ascend"] = Capsule<ascend::Gather>();
  handlers["scatter_add_ascend"] = Capsule<ascend::ScatterAdd>();
  handlers["lerp_ascend"] = Capsule<ascend::Lerp>();
  handlers["lerp_inplace_ascend"] = Capsule<ascend::LerpInplace>();
  handlers["split_ascend"] = Capsule<ascend::Split>();
  handlers["concatenate_ascend"] = Capsule<ascend::Concatenate>();
  return handlers;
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

  // These wait for any call that is using the device.
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("describe_ascend", ascend::DescribeDevice, without_gil);
  module.def("open_ascend", ascend::OpenDevice, without_gil);
  module.def("close_ascend", ascend::CloseDevice, without_gil);
}

}  // namespace jax_aclnn
