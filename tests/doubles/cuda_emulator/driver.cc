// The driver API.
#include <dlfcn.h>

#include <atomic>
#include <csetjmp>
#include <cstring>
#include <numeric>

#include "launch.h"
#include "state.h"

namespace {

// clang-format off
#define STATUSES(X) \
  X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100) \
  X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201) X(NO_BINARY_FOR_GPU, 209) \
  X(INVALID_PTX, 218) X(UNSUPPORTED_PTX_VERSION, 222) X(INVALID_HANDLE, 400) X(NOT_FOUND, 500) \
  X(ILLEGAL_ADDRESS, 700) X(LAUNCH_OUT_OF_RESOURCES, 701) X(MISALIGNED_ADDRESS, 716) \
  X(LAUNCH_FAILED, 719) X(STREAM_CAPTURE_UNSUPPORTED, 900) X(UNKNOWN, 999)
// clang-format on
#define AS_CONSTANT(name, status) name = status,
#define AS_NAME(name, status) {status, "CUDA_ERROR_" #name},
enum { STATUSES(AS_CONSTANT) };

constexpr int kRelaxed = 2, kLaunchBound = 256;

struct Module {
  int device;
  std::string object;  // A path. The address of this member is the function's handle.
};

std::atomic<bool> initialized;
auto& modules = *new std::map<const void*, Module*>;  // By handle. `state.mutex` guards both.
auto& functions = *new std::map<const void*, Module*>;
thread_local std::jmp_buf launch_site;

Module* Find(const std::map<const void*, Module*>& handles, const void* handle) {
  std::lock_guard lock(state.mutex);
  return handles.contains(handle) ? handles.at(handle) : nullptr;
}

// The number of the device whose `member` this is, or -1.
int Owner(const void* handle, char Device::* member) {
  for (int device = 0; device < state.switches.device_count; ++device) {
    if (handle == &(state.devices[device].*member)) return device;
  }
  return -1;
}

int EnterDriver(const char* entry_point) {
  TRY(Enter(entry_point));
  REQUIRE(initialized, NOT_INITIALIZED, "called before cuInit");
  return 0;
}

int EnterContext(const char* entry_point) {
  TRY(EnterDriver(entry_point));
  REQUIRE(!thread.contexts.empty(), INVALID_CONTEXT, "no context is current");
  return 0;
}

int EnterStream(const char* entry_point, void* stream) {
  TRY(EnterContext(entry_point));
  int device = Owner(stream, &Device::stream);
  REQUIRE(thread.call && device == thread.call->device, INVALID_HANDLE, "not the handler's stream");
  REQUIRE(thread.contexts.back() == device, INVALID_CONTEXT, "the wrong context is current");
  return 0;
}

bool OnDevice(uintptr_t start, size_t size) {
  for (auto span : thread.call->memory) {
    if (size <= span.size && start - span.start <= span.size - size) return true;
  }
  return false;
}

void Fault(int status, const char* what, const char* file, unsigned line) {
  thread.entry_point = "kernel";
  Violate(std::string(what) + " at " + file + ':' + std::to_string(line));
  thread.call->fault = status;
  std::longjmp(launch_site, 1);
}

// An affine permutation of all the threads of the grid.
void Shuffle(cuda_emulator::Launch& launch) {
  std::lock_guard lock(state.mutex);
  unsigned long long first = state.records.random(), step;
  do step = state.records.random() % launch.count;
  while (std::gcd(step, launch.count) != 1);
  for (int d = 0; d < 6; first /= launch.sizes[d], step /= launch.sizes[d], ++d) {
    launch.first[d] = first % launch.sizes[d];
    launch.step[d] = step % launch.sizes[d];
  }
}

}  // namespace

int Drain(Call& call) {
  for (auto& work : call.queue) {
    if (!call.fault) work.run();
  }
  call.queue.clear();
  return call.fault;
}

EXPORT int cuInit(unsigned flags) {
  TRY(Enter(__func__));
  REQUIRE(flags == 0, INVALID_VALUE, "the flags must be 0");
  if (state.switches.device_count == 0) return NO_DEVICE;
  initialized = true;
  return 0;
}

EXPORT int cuGetErrorName(int error, const char** name) {
  static const std::map<int, const char*> names = {STATUSES(AS_NAME){0, "CUDA_SUCCESS"}};
  *name = nullptr;
  TRY(Enter(__func__));
  if (names.contains(error)) *name = names.at(error);
  return *name ? 0 : INVALID_VALUE;
}

EXPORT int cuDeviceGetCount(int* count) {
  TRY(EnterDriver(__func__));
  *count = state.switches.device_count;
  return 0;
}

EXPORT int cuDeviceGet(int* device, int ordinal) {
  TRY(EnterDriver(__func__));
  REQUIRE(ordinal >= 0 && ordinal < state.switches.device_count, INVALID_DEVICE, "no such device");
  *device = ordinal;
  return 0;
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kMajor = 75, kMinor = 76;
  TRY(EnterDriver(__func__));
  REQUIRE(device >= 0 && device < state.switches.device_count, INVALID_DEVICE, "no such device");
  REQUIRE(attribute == kMajor || attribute == kMinor, INVALID_VALUE, "attribute not emulated");
  int architecture = state.switches.architectures[device];
  *value = attribute == kMajor ? architecture / 10 : architecture % 10;
  return 0;
}

EXPORT int cuStreamGetCtx(void* stream, void** context) {
  TRY(EnterDriver(__func__));
  int device = Owner(stream, &Device::stream);
  REQUIRE(device >= 0, INVALID_HANDLE, "not a stream");
  REQUIRE(!thread.call || !thread.call->capturing, STREAM_CAPTURE_UNSUPPORTED, "during capture");
  *context = &state.devices[device].context;
  return 0;
}

EXPORT int cuCtxGetCurrent(void** context) {
  TRY(EnterDriver(__func__));
  *context = thread.contexts.empty() ? nullptr : &state.devices[thread.contexts.back()].context;
  return 0;
}

EXPORT int cuCtxPushCurrent_v2(void* context) {
  TRY(EnterDriver(__func__));
  int device = Owner(context, &Device::context);
  REQUIRE(device >= 0, INVALID_CONTEXT, "not a context");
  thread.contexts.push_back(device);
  return 0;
}

// Pops even with an injected failure, since the caller could do nothing else about it.
EXPORT int cuCtxPopCurrent_v2(void** context) {
  int status = EnterContext(__func__);
  if (thread.contexts.empty()) return status;
  if (context) *context = &state.devices[thread.contexts.back()].context;
  thread.contexts.pop_back();
  return status;
}

EXPORT int cuCtxGetDevice(int* device) {
  TRY(EnterContext(__func__));
  *device = thread.contexts.back();
  return 0;
}

EXPORT int cuThreadExchangeStreamCaptureMode(int* mode) {
  TRY(EnterDriver(__func__));
  REQUIRE(*mode >= 0 && *mode <= kRelaxed, INVALID_VALUE, "no such mode");
  std::swap(*mode, thread.capture_mode);
  return 0;
}

EXPORT int cuModuleLoadData(void** handle, const char* image) {
  TRY(EnterContext(__func__));
  REQUIRE(!thread.call || !thread.call->capturing || thread.capture_mode == kRelaxed,
          STREAM_CAPTURE_UNSUPPORTED, "during capture, and not in relaxed mode");
  REQUIRE(!thread.call || !thread.call->executing || !state.switches.has_collectives, UNKNOWN,
          "in the execute stage, where it can deadlock with another GPU's collective");
  REQUIRE(image, INVALID_VALUE, "no image");
  bool cubin = image == std::string(kCubin.c_str());
  REQUIRE(cubin || std::string(image).starts_with(kPtx), INVALID_IMAGE, "not an image");
  char* path;
  int built = std::strtol(image + (cubin ? kCubin : kPtx).size(), &path, 10);
  int device = thread.contexts.back(), actual = state.switches.architectures[device];
  REQUIRE(built <= actual && (!cubin || built / 10 == actual / 10),
          cubin ? NO_BINARY_FOR_GPU : INVALID_PTX,
          "architecture " + std::to_string(actual) + " cannot run " + std::to_string(built));
  auto* module = new Module{device, path + 1};
  std::lock_guard lock(state.mutex);
  *handle = modules[module] = functions[&module->object] = module;
  return 0;
}

EXPORT int cuModuleGetFunction(void** function, void* handle, const char* name) {
  TRY(EnterContext(__func__));
  Module* module = Find(modules, handle);
  REQUIRE(module, INVALID_HANDLE, "not a module");
  REQUIRE(module->device == thread.contexts.back(), INVALID_CONTEXT, "another context's module");
  REQUIRE(name == std::string("Kernel"), NOT_FOUND, "no such function");
  *function = &module->object;
  return 0;
}

EXPORT int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned x, unsigned y, unsigned z, unsigned shared_bytes, void* stream,
                          void** parameters, void** extra) {
  TRY(EnterStream(__func__, stream));
  Module* module = Find(functions, function);
  REQUIRE(module, INVALID_HANDLE, "not a function");
  REQUIRE(module->device == thread.call->device, INVALID_HANDLE, "another context's function");
  REQUIRE(!shared_bytes && !extra, INVALID_VALUE, "shared memory and `extra` are not emulated");

  constexpr unsigned kLimits[] = {1024, 1024, 64, 0x7fffffff, 65535, 65535};
  cuda_emulator::Launch launch = {{x, y, z, grid_x, grid_y, grid_z}, {}, {}, 1, nullptr, Fault};
  for (int d = 0; d < 6; launch.count *= launch.sizes[d++]) {
    REQUIRE(launch.sizes[d] && launch.sizes[d] <= kLimits[d], INVALID_VALUE,
            (d < 3 ? "a block size of " : "a grid size of ") + std::to_string(launch.sizes[d]));
  }
  REQUIRE(x * y * z <= kLaunchBound, INVALID_VALUE, "a block beyond the launch bounds");
  Shuffle(launch);

  std::string log;
  if (Build(module->object, log)) return INVALID_IMAGE;
  void* object = dlopen(module->object.c_str(), RTLD_NOW);
  REQUIRE(object, INVALID_IMAGE, dlerror());
  auto* entry = (cuda_emulator::Entry*)dlsym(object, "emulator_entry");
  {
    std::lock_guard lock(state.mutex);
    ++state.records.calls[module->object.substr(state.cache.size())];
  }

  std::vector<long long> values(entry->parameter_count);
  for (size_t i = 0; i < values.size(); ++i) {
    REQUIRE(parameters && parameters[i], INVALID_VALUE, "a parameter is missing");
    std::memcpy(&values[i], parameters[i], sizeof values[i]);
    REQUIRE(!entry->is_pointer[i] || !values[i] || OnDevice(values[i], 0), ILLEGAL_ADDRESS,
            "parameter " + std::to_string(i) + " is not in device memory");
  }
  thread.call->queue.push_back({[=]() mutable {
    launch.parameters = values.data();
    if (!setjmp(launch_site)) entry->run(launch);
  }});
  return 0;
}

EXPORT int cuMemsetD8Async(uintptr_t start, unsigned char byte, size_t size, void* stream) {
  TRY(EnterStream(__func__, stream));
  if (size == 0) return 0;
  REQUIRE(OnDevice(start, size), INVALID_VALUE, "not in device memory");
  thread.call->queue.push_back({[=] { std::memset((void*)start, byte, size); }});
  return 0;
}

EXPORT int cuMemcpyDtoHAsync_v2(void* host, uintptr_t start, size_t size, void* stream) {
  TRY(EnterStream(__func__, stream));
  REQUIRE(!thread.call->capturing, STREAM_CAPTURE_UNSUPPORTED, "during capture");
  if (size == 0) return 0;
  REQUIRE(OnDevice(start, size), INVALID_VALUE, "the source is not in device memory");
  REQUIRE(host && !OnDevice((uintptr_t)host, 1), INVALID_VALUE, "the target is not on the host");
  thread.call->queue.push_back({[=] { std::memcpy(host, (void*)start, size); }, true});
  return 0;
}

EXPORT int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t size, void* stream) {
  TRY(EnterStream(__func__, stream));
  REQUIRE(OnDevice(to, size) && OnDevice(from, size), INVALID_VALUE, "not in device memory");
  thread.call->queue.push_back({[=] { std::memcpy((void*)to, (void*)from, size); }});
  return 0;
}

EXPORT int cuStreamSynchronize(void* stream) {
  TRY(EnterStream(__func__, stream));
  REQUIRE(!thread.call->capturing, STREAM_CAPTURE_UNSUPPORTED, "during capture");
  return Drain(*thread.call);
}
