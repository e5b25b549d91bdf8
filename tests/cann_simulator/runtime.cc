// Start-up, error text, devices, contexts and streams.
#include <algorithm>
#include <set>
#include <utility>

#include "state.h"

namespace cannsim {
namespace {

void require_initialized() {
  require(state().initialized, kAclUninitialized, "aclInit has not been called");
}

void require_device(int device) {
  require_initialized();
  require(state().device_count > 0, kRtNoDevice, "there is no device");
  require(device >= 0 && device < state().device_count, kRtInvalidDevice, "no such device id");
}

Handle open_context(int device) {
  const Handle context = new_handle();
  state().contexts[context] = device;
  state().streams[context] = {context};
  return context;
}

void close_context(Handle context) {
  std::erase_if(state().streams, [&](const auto& entry) {
    if (entry.second.context != context) return false;
    expect(entry.second.queue.empty(), "a stream of the context still has queued work");
    return true;
  });
  state().contexts.erase(context);
}

void run_task(const Task& task, int device) {
  for (const auto* ranges : {&task.reads, &task.writes}) {
    for (const Range range : *ranges) {
      const Allocation* allocation = find_allocation(range);
      insist(allocation, kRtVectorCoreFault, "queued work uses memory that is not allocated");
      insist(allocation->device == device || allocation->device == kHost, kRtVectorCoreFault,
             "queued work uses the memory of another device");
    }
  }
  task.run();
}

void check_option(int option, int64_t value) {
  require(option == 0 && (value == 0 || value == 1), kAclInvalidParam, "unknown option or value");
}

}  // namespace

int current_device(int status_without_context) {
  require_initialized();
  const auto found = state().contexts.find(this_thread().context);
  require(found != state().contexts.end(), status_without_context, "this thread has no context");
  return found->second;
}

Stream& find_stream(Handle stream) {
  current_device();
  const Handle context = this_thread().context;
  const auto found = state().streams.find(stream ? stream : context);
  insist(found != state().streams.end() && stream != context, kRtParamInvalid,
         "the stream is not live");
  require(found->second.context == context, kRtStreamContext, "the stream has another context");
  return found->second;
}

// A fault drops all later work, until aclrtSynchronizeStream has reported it.
void drain(Stream& stream) {
  const char* const caller = state().function;
  for (const Task& task : std::exchange(stream.queue, {})) {
    if (stream.fault.status) break;
    state().function = task.function;
    try {
      run_task(task, state().contexts[stream.context]);
    } catch (const Failure& fault) {
      stream.fault = fault;
    }
  }
  state().function = caller;
}

extern "C" {

int cannsim_aclInit(const char*) {
  return call(__func__, [] {
    require(!std::exchange(state().initialized, true), kAclRepeatInitialize, "repeated");
  });
}

int cannsim_aclFinalize() {
  return releasing_call(__func__, [] {
    require(std::exchange(state().initialized, false), kAclRepeatFinalize, "repeated");
    while (!state().contexts.empty()) close_context(state().contexts.begin()->first);
    state().devices.clear();
  });
}

const char* cannsim_aclGetRecentErrMsg() {
  std::lock_guard lock(state().mutex);
  const bool injected = begin_call(__func__);
  Thread& thread = this_thread();
  std::fill(thread.last_read.begin(), thread.last_read.end(), '?');  // spoils a kept pointer
  const std::string errors = std::exchange(thread.errors, {});
  if (injected || errors.empty()) return nullptr;
  return thread.last_read.assign(errors).c_str();
}

const char* cannsim_aclrtGetSocName() {
  const char* name = nullptr;
  call(__func__, [&] {
    require_device(0);
    static auto* const names = new std::set<std::string>;  // outlive a change of chip
    name = names->insert(state().chip).first->c_str();
  });
  return name;
}

int cannsim_aclrtGetDeviceCount(uint32_t* count) {
  return call(__func__, [&] {
    require(count, kAclInvalidParam, "count is null");
    *count = state().device_count;
  });
}

int cannsim_aclrtSetDevice(int32_t id) {
  return call(__func__, [&] {
    require_device(id);
    Device& device = state().devices[id];
    if (device.references++ == 0) device.default_context = open_context(id);
    this_thread().context = device.default_context;
  });
}

int cannsim_aclrtGetDevice(int32_t* id) {
  return call(__func__, [&] {
    require(id, kAclInvalidParam, "deviceId is null");
    *id = current_device();
  });
}

int cannsim_aclrtResetDevice(int32_t id) {
  return releasing_call(__func__, [&] {
    require_device(id);
    Device& device = state().devices[id];
    insist(device.references > 0, kRtContextNull, "more resets than aclrtSetDevice calls");
    if (--device.references == 0) close_context(device.default_context);
  });
}

int cannsim_aclrtCreateContext(Handle* context, int32_t id) {
  return call(__func__, [&] {
    require(context, kAclInvalidParam, "context is null");
    require_device(id);
    *context = this_thread().context = open_context(id);
  });
}

int cannsim_aclrtDestroyContext(Handle context) {
  return releasing_call(__func__, [&] {
    require(context, kAclInvalidParam, "context is null");
    insist(state().contexts.contains(context), kRtContextNull, "the context is not live");
    insist(state().devices[state().contexts[context]].default_context != context, kRtParamInvalid,
           "a default context belongs to its device");
    close_context(context);
  });
}

int cannsim_aclrtSetCurrentContext(Handle context) {
  return call(__func__, [&] {
    require(context, kAclInvalidParam, "context is null");
    insist(state().contexts.contains(context), kRtContextNull, "the context is not live");
    this_thread().context = context;
  });
}

int cannsim_aclrtGetCurrentContext(Handle* context) {
  return call(__func__, [&] {
    require(context, kAclInvalidParam, "context is null");
    current_device();
    *context = this_thread().context;
  });
}

int cannsim_aclrtCreateStream(Handle* stream) {
  return call(__func__, [&] {
    require(stream, kAclInvalidParam, "stream is null");
    current_device();
    const size_t limit = chip() == Chip::kFirstGeneration ? 2048 : 1984;
    require(state().streams.size() < limit, kRtDriver, "too many streams");
    *stream = new_handle();
    state().streams[*stream] = {this_thread().context};
  });
}

int cannsim_aclrtDestroyStream(Handle stream) {
  return releasing_call(__func__, [&] {
    require(stream, kAclInvalidParam, "stream is null");
    expect(find_stream(stream).queue.empty(), "the stream still has queued work");
    state().streams.erase(stream);
  });
}

int cannsim_aclrtSynchronizeStream(Handle handle) {
  const auto run_queue = [&] {
    Stream& stream = find_stream(handle);
    drain(stream);
    if (stream.fault.status) throw std::exchange(stream.fault, {});
  };
  const auto drop_queue = [&] {
    Stream& stream = find_stream(handle);
    stream = {stream.context};
  };
  return call(__func__, run_queue, drop_queue);
}

int cannsim_aclrtSetSysParamOpt(int option, int64_t value) {
  return call(__func__, [&] {
    check_option(option, value);
    state().deterministic = value;
  });
}

// Accepted, but the ops read only the process-wide value.
int cannsim_aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return call(__func__, [&] {
    current_device();
    check_option(option, value);
  });
}

}  // extern "C"
}  // namespace cannsim
