// Error text, devices, contexts and streams.
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <utility>

#include "state.h"

namespace cannsim {
namespace {

void require_device(int device) {
  require_initialized();
  require(state().device_count > 0, kRtNoDevice, "there is no device");
  require(device >= 0 && device < state().device_count, kRtInvalidDevice, "no such device id");
}

Handle open_context(int device) {
  const Handle context = new_handle();
  state().contexts[context] = {device};
  state().streams[context] = {context};
  return context;
}

void make_current(Handle context) {
  this_thread().context = context;
  state().records.threads_with_context.insert(syscall(SYS_gettid));
}

// The fault drops the queued work of every stream of the device.
void stick(int device, const std::string& message) {
  Failure& fault = state().devices[device].fault;
  if (!fault.status) fault = {kRtVectorCoreFault, message};
  for (auto& entry : state().streams) {
    if (state().contexts[entry.second.context].device == device) entry.second.queue.clear();
  }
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

}  // namespace

int current_device(int status_without_context) {
  require_initialized();
  const auto found = state().contexts.find(this_thread().context);
  require(found != state().contexts.end(), status_without_context, "this thread has no context");
  return found->second.device;
}

int healthy_device() {
  const int device = current_device();
  const Failure& fault = state().devices[device].fault;
  require(!fault.status, fault.status, ("the device has a fault from " + fault.message).c_str());
  return device;
}

void close_context(Handle context) {
  State& sim = state();
  std::erase_if(sim.streams, [&](const auto& entry) {
    if (entry.second.context != context) return false;
    expect(entry.second.queue.empty(), "a stream of the context still has queued work");
    return true;
  });
  const int device = sim.contexts[context].device;
  sim.contexts.erase(context);
  const auto shares_device = [&](const auto& entry) { return entry.second.device == device; };
  if (std::none_of(sim.contexts.begin(), sim.contexts.end(), shares_device)) {
    sim.devices[device].fault = {};
  }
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

bool drain(Stream& stream) {
  const char* const caller = state().function;
  const int device = state().contexts[stream.context].device;
  try {
    for (const Task& task : std::exchange(stream.queue, {})) {
      state().function = task.function;
      run_task(task, device);
    }
  } catch (const Failure& fault) {
    stick(device, fault.message);
  }
  state().function = caller;
  return !state().devices[device].fault.status;
}

extern "C" {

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
    require(state().device_count > 0, kRtNoDevice, "there is no device");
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
    make_current(device.default_context);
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
    make_current(*context = open_context(id));
  });
}

int cannsim_aclrtDestroyContext(Handle context) {
  return releasing_call(__func__, [&] {
    require(context, kAclInvalidParam, "context is null");
    insist(state().contexts.contains(context), kRtContextNull, "the context is not live");
    insist(state().devices[state().contexts[context].device].default_context != context,
           kRtParamInvalid, "a default context belongs to its device");
    close_context(context);
  });
}

int cannsim_aclrtSetCurrentContext(Handle context) {
  return call(__func__, [&] {
    require(context, kAclInvalidParam, "context is null");
    insist(state().contexts.contains(context), kRtContextNull, "the context is not live");
    make_current(context);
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
    require(state().streams.size() < stream_limit(), kRtDriver, "too many streams");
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
    drain(find_stream(handle));
    healthy_device();
  };
  const auto fault = [&] {
    find_stream(handle);
    stick(current_device(), "aclrtSynchronizeStream: injected failure");
  };
  return call(__func__, run_queue, fault);
}

}  // extern "C"
}  // namespace cannsim
