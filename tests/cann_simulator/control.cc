// Settings, records and failure injection, and the functions through which tests reach them.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace cannsim {
namespace {

void configure(State& sim, const std::string& name, const char* value) {
  if (name == "CHIP") sim.chip = value;
  if (name == "DEVICE_COUNT") sim.device_count = std::atoll(value);
  if (name == "MEMORY_LIMIT") sim.memory_limit = std::atoll(value);
  if (name == "FAIL") {  // function[:nth[:status[:repeat]]]
    const size_t length = std::strcspn(value, ":");
    long nth = 1;
    int status = 0, repeat = 0;
    std::sscanf(value + length, ":%ld:%d:%d", &nth, &status, &repeat);
    sim.injections.push_back({std::string(value, length), nth, status, repeat != 0});
  }
}

State* initial_state() {
  auto* sim = new State;
  for (const std::string name : {"CHIP", "DEVICE_COUNT", "MEMORY_LIMIT", "FAIL"}) {
    const char* value = std::getenv(("CANN_SIMULATOR_" + name).c_str());
    if (value && *value) configure(*sim, name, value);
  }
  return sim;
}

int typical_failure(std::string_view function) {
  if (function.starts_with("aclrtMalloc")) return kRtOutOfMemory;
  if (function == "aclrtSynchronizeStream") return kRtVectorCoreFault;
  if (function.ends_with("GetWorkspaceSize")) return kNnInnerNullptr;
  if (function.starts_with("aclnn")) return kNnRuntime;
  if (function.starts_with("aclDestroy") || function.starts_with("aclSet")) return kNnInner;
  return kRtDriver;
}

std::string line(const char* name, int64_t value) {
  return std::string(name) + " " + std::to_string(value) + "\n";
}

std::string live_handles(const State& sim) {
  int64_t pinned = 0, default_contexts = 0;
  for (const auto& entry : sim.allocations) pinned += entry.second.device == kHost;
  for (const auto& entry : sim.devices) default_contexts += entry.second.references > 0;
  return line("context", sim.contexts.size() - default_contexts) +
         line("stream", sim.streams.size() - sim.contexts.size()) +
         line("device_memory", sim.allocations.size() - pinned) + line("host_memory", pinned) +
         line("tensor", sim.tensors.size()) + line("scalar", sim.scalars.size()) +
         line("int_array", sim.int_arrays.size()) + line("tensor_list", sim.tensor_lists.size()) +
         line("executor", sim.executors.size());
}

std::string report(const State& sim, const std::string& topic) {
  if (topic == "chip") return sim.chip;
  if (topic == "violations") return sim.violations;
  if (topic == "handles") return live_handles(sim);
  std::string text;
  if (topic == "log") {
    for (const char* function : sim.log) text.append(function).append("\n");
  } else if (topic == "counts") {
    for (const auto& [function, count] : sim.counts) text += line(function, count);
  } else if (topic == "devices") {
    for (const auto& entry : sim.contexts) text += std::to_string(entry.second) + "\n";
  } else {
    int64_t queued = 0;
    for (const auto& entry : sim.streams) queued += entry.second.queue.size();
    text = line("device_count", sim.device_count) + line("memory_limit", sim.memory_limit) +
           line("device_bytes", sim.device_bytes) + line("queued", queued) +
           line("peak_device_bytes", sim.peak_device_bytes) +
           line("pending_failures", sim.injections.size());
  }
  return text;
}

}  // namespace

// Never destroyed, so that a client's static destructors can still call in.
State& state() {
  static State* const sim = initial_state();
  return *sim;
}

int thread_id() {
  static int last = 0;  // guarded by the state's mutex
  thread_local const int id = ++last;
  return id;
}

Chip chip() {
  const std::string& name = state().chip;
  if (name.starts_with("Ascend950") || name.starts_with("Ascend910_95")) return Chip::k950;
  // Plain "Ascend910B" is a first-generation chip.
  const bool a2 = name.starts_with("Ascend910B") && name != "Ascend910B";
  return a2 || name.starts_with("Ascend910_93") ? Chip::kA2 : Chip::kFirstGeneration;
}

void require(bool condition, int status, const char* message) {
  if (!condition) throw Failure{status, std::string(state().function) + ": " + message};
}

void expect(bool condition, const char* message) {
  if (!condition) state().violations += std::string(state().function) + ": " + message + "\n";
}

void insist(bool condition, int status, const char* message) {
  expect(condition, message);
  require(condition, status, message);
}

int begin_call(const char* symbol) {
  State& sim = state();
  sim.function = symbol + std::strlen("cannsim_");
  sim.descriptors.clear();
  sim.log.push_back(sim.function);
  ++sim.counts[sim.function];

  int status = 0;
  for (Injection& injection : sim.injections) {
    const bool matches = injection.function.empty() || injection.function == sim.function;
    if (matches && --injection.countdown <= 0) {
      status = injection.status ? injection.status : typical_failure(sim.function);
    }
  }
  std::erase_if(sim.injections, [](const Injection& i) { return i.countdown <= 0 && !i.repeat; });
  return status;
}

int record_current_exception() {
  Failure failure;
  try {
    throw;
  } catch (const Failure& thrown) {
    failure = thrown;
  } catch (const std::exception& error) {
    failure = {kRtOutOfMemory, std::string(state().function) + ": " + error.what()};
  }
  this_thread().errors += "[simulated CANN] " + failure.message + "\n";
  return failure.status;
}

extern "C" void cannsim_configure(const char* name, const char* value) {
  std::lock_guard lock(state().mutex);
  configure(state(), name, value);
}

// The text is valid until this thread asks again.
extern "C" const char* cannsim_report(const char* topic) {
  std::lock_guard lock(state().mutex);
  return (this_thread().last_report = report(state(), topic)).c_str();
}

extern "C" void cannsim_clear() {
  State& sim = state();
  std::lock_guard lock(sim.mutex);
  sim.log.clear();
  sim.counts.clear();
  sim.violations.clear();
  sim.injections.clear();
  sim.peak_device_bytes = sim.device_bytes;
}

}  // namespace cannsim
