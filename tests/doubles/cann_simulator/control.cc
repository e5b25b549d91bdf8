// Settings, failure injection and the frame around every call.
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

void require(bool condition, int status, const char* message) {
  if (!condition) throw Failure{status, std::string(state().function) + ": " + message};
}

void expect(bool condition, const char* message) {
  if (condition) return;
  state().records.violations.push_back(std::string(state().function) + ": " + message);
  if (state().exiting) write_exit_report();
}

void insist(bool condition, int status, const char* message) {
  expect(condition, message);
  require(condition, status, message);
}

int begin_call(const char* symbol) {
  State& sim = state();
  sim.function = symbol + std::strlen("cannsim_");
  sim.descriptors.clear();
  sim.records.log.push_back(sim.function);
  ++sim.records.counts[sim.function];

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

extern "C" void cannsim_clear() {
  State& sim = state();
  std::lock_guard lock(sim.mutex);
  sim.records = {};
  sim.injections.clear();
  sim.peak_device_bytes = sim.device_bytes;
}

}  // namespace cannsim
