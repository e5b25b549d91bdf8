// The extension jax_aclnn._native: the back ends' handlers, and the settings that they read.
//
// This uses Python's C API, because a binding library would add a tenth to the time of a build.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <iterator>
#include <map>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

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

// Thrown when Python's own error is set already.
struct PythonError {};

void Check(bool succeeded) {
  if (!succeeded) throw PythonError{};
}

// Owns a new reference.
class Object {
 public:
  explicit Object(PyObject* object) : object_(object) { Check(object); }
  Object(Object&& other) : object_(other.release()) {}
  ~Object() { Py_XDECREF(object_); }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

Object ToPython(Object object) { return object; }
Object ToPython(bool value) { return Object(PyBool_FromLong(value)); }
Object ToPython(int value) { return Object(PyLong_FromLong(value)); }
Object ToPython(const std::string& text) {
  return Object(PyUnicode_DecodeFSDefaultAndSize(text.data(), text.size()));
}

template <typename Items>
Object ListOf(const Items& items) {
  Object list(PyList_New(0));
  for (const auto& item : items) Check(PyList_Append(list.get(), ToPython(item).get()) == 0);
  return list;
}

void Put(const Object& dict, const std::string& key, const Object& value) {
  Check(PyDict_SetItemString(dict.get(), key.c_str(), value.get()) == 0);
}

void Add(const Object& handlers, const std::string& name, XLA_FFI_Handler* entry_point) {
  Put(handlers, name,
      Object(PyCapsule_New(reinterpret_cast<void*>(entry_point), nullptr, nullptr)));
}

template <const auto& kTable>
void AddHostHandlers(const Object& handlers, const std::string& suffix) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    XLA_FFI_Handler* const entry_points[] = {&XlaEntryPoint<kTable[kIndex].run>...};
    for (size_t i = 0; i < std::size(kTable); ++i) {
      Add(handlers, kTable[i].name + suffix, entry_points[i]);
    }
  }(std::make_index_sequence<std::size(kTable)>());
}

Object Handlers() {
  Object handlers(PyDict_New());
  AddHostHandlers<cpu::kHandlers>(handlers, "");
  AddHostHandlers<ascend::kHandlers>(handlers, "_ascend");
  return handlers;
}

Object CudaHandlers() {
  Object handlers(PyDict_New());
  Add(handlers, "launch_cuda", CudaLaunchEntryPoint);
  Add(handlers, "report_cuda", CudaReportEntryPoint);
  return handlers;
}

Object CudaHeaders() {
  Object headers(PyDict_New());
  for (const auto& [name, text] : cuda::KernelHeaders()) Put(headers, name, ToPython(text));
  return headers;
}

Object CudaSources() { return Object(PySet_New(ListOf(cuda::CompiledSources()).get())); }

Object CompileCuda(PyObject* arguments) {
  const char* source;
  int architecture;
  Check(PyArg_ParseTuple(arguments, "si", &source, &architecture));
  const std::string& code = cuda::Compile(source, architecture);
  return Object(PyBytes_FromStringAndSize(code.data(), code.size()));
}

// For the functions that wait for any call that is using the device.
template <auto kFunction>
auto WithoutGil() {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> state(PyEval_SaveThread(),
                                                                       PyEval_RestoreThread);
  return kFunction();
}

// Each of these adapts a function to take a tuple of arguments.
template <auto kFunction>
Object Getter(PyObject* arguments) {
  Check(PyArg_ParseTuple(arguments, ""));
  if constexpr (std::is_void_v<decltype(kFunction())>) {
    kFunction();
    return Object(Py_NewRef(Py_None));
  } else if constexpr (requires { ToPython(kFunction()); }) {
    return ToPython(kFunction());
  } else {
    return ListOf(kFunction());
  }
}

template <auto kFunction, typename Value, char kFormat>
Object Setter(PyObject* arguments) {
  constexpr char format[] = {kFormat, 0};
  Value value;
  Check(PyArg_ParseTuple(arguments, format, &value));
  kFunction(value);
  return Object(Py_NewRef(Py_None));
}

#if defined(HAS_PROJECTION)
Object ProjectedSavings() { return Object(PyFloat_FromDouble(TakeProjectedSavings())); }
#endif

// Turns exceptions into Python's.
[[gnu::noinline]] PyObject* RunMethod(Object (*body)(PyObject*), PyObject* arguments) {
  try {
    return body(arguments).release();
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_Format(PyExc_ValueError, "%s", error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return nullptr;
}

template <Object (*kBody)(PyObject*)>
constexpr PyMethodDef Method(const char* name) {
  return {name, [](PyObject*, PyObject* arguments) { return RunMethod(kBody, arguments); },
          METH_VARARGS, nullptr};
}

PyMethodDef methods[] = {
    Method<Getter<Handlers>>("handlers"),
    Method<Getter<SimdLevels>>("simd_levels"),
    Method<Getter<SimdLevel>>("simd_level"),
    Method<Setter<SetSimdLevel, const char*, 's'>>("set_simd_level"),
    Method<Getter<HugePagesEnabled>>("huge_pages"),
    Method<Setter<EnableHugePages, int, 'p'>>("set_huge_pages"),
#if defined(HAS_PROJECTION)
    Method<Setter<ProjectOntoThreads, int, 'i'>>("project_onto_threads"),
    Method<Getter<ProjectedSavings>>("take_projected_savings"),
#endif

    Method<Getter<CudaHandlers>>("cuda_handlers"),
    Method<Setter<cuda::SetDriverPath, const char*, 's'>>("set_cuda_driver"),
    Method<Setter<cuda::SetCompilerPath, const char*, 's'>>("set_cuda_compiler"),
    Method<Getter<cuda::DescribeDevices>>("describe_cuda"),
    Method<Getter<CudaHeaders>>("cuda_headers"),
    Method<Getter<cuda::CompilerArchitectures>>("cuda_architectures"),
    Method<Getter<CudaSources>>("cuda_sources"),
    Method<CompileCuda>("compile_cuda"),

    Method<Getter<WithoutGil<ascend::DescribeDevice>>>("describe_ascend"),
    Method<Getter<WithoutGil<ascend::OpenDevice>>>("open_ascend"),
    Method<Getter<WithoutGil<ascend::CloseDevice>>>("close_ascend"),
    {},
};

Object CreateModule(PyObject*) {
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  Object module(PyModule_Create(&definition));
  const Object version(Py_BuildValue("ii", XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR));
  Check(PyModule_AddObjectRef(module.get(), "FFI_VERSION", version.get()) == 0);
  Py_AtExit(ascend::FinalizeCann);  // After the `atexit` hooks of other users of CANN.
  return module;
}

}  // namespace
}  // namespace jax_aclnn

PyMODINIT_FUNC PyInit__native() { return jax_aclnn::RunMethod(jax_aclnn::CreateModule, nullptr); }
