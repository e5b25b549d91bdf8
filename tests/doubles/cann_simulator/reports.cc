// The records as text: for the Python controls, and as JSON when the process exits.
#include <cstdio>
#include <cstdlib>

#include "state.h"

namespace cannsim {
namespace {

using Numbers = std::vector<std::pair<const char*, int64_t>>;

std::string line(const std::string& name, int64_t value) {
  return name + " " + std::to_string(value) + "\n";
}

std::string lines(const Numbers& numbers) {
  std::string text;
  for (const auto& [name, value] : numbers) text += line(name, value);
  return text;
}

Numbers live_handles(const State& sim) {
  int64_t pinned = 0, default_contexts = 0;
  for (const auto& entry : sim.allocations) pinned += entry.second.device == kHost;
  for (const auto& entry : sim.devices) default_contexts += entry.second.references > 0;
  return {{"context", sim.contexts.size() - default_contexts},
          {"stream", sim.streams.size() - sim.contexts.size()},
          {"device_memory", sim.allocations.size() - pinned},
          {"host_memory", pinned},
          {"tensor", sim.tensors.size()},
          {"scalar", sim.scalars.size()},
          {"int_array", sim.int_arrays.size()},
          {"tensor_list", sim.tensor_lists.size()},
          {"executor", sim.executors.size()}};
}

Numbers numbers(const State& sim) {
  int64_t queued = 0;
  for (const auto& entry : sim.streams) queued += entry.second.queue.size();
  const Handle context = this_thread().context;
  const auto current = sim.contexts.find(context);
  const bool has_context = current != sim.contexts.end();
  return {{"device_count", sim.device_count},
          {"memory_limit", sim.memory_limit},
          {"device_bytes", sim.device_bytes},
          {"peak_device_bytes", sim.peak_device_bytes},
          {"queued", queued},
          {"pending_failures", sim.injections.size()},
          {"init_count", sim.init_count},
          {"level", sim.level},
          {"context", has_context ? context : 0},
          {"device", has_context ? current->second.device : 0},
          {"unordered_sums", sim.records.unordered_sums},
          {"scatter_scans", sim.records.scatter_scans},
          {"bytes_to_device", sim.records.bytes_to_device},
          {"bytes_to_host", sim.records.bytes_to_host}};
}

std::string report(const State& sim, const std::string& topic) {
  const Records& records = sim.records;
  if (topic == "chip") return sim.chip;
  if (topic == "flag_writes") return records.flag_writes;
  if (topic == "handles") return lines(live_handles(sim));
  if (topic == "numbers") return lines(numbers(sim));
  std::string text;
  if (topic == "log") {
    for (const char* function : records.log) text.append(function).append("\n");
  } else if (topic == "violations") {
    for (const std::string& violation : records.violations) text += violation + "\n";
  } else if (topic == "counts") {
    for (const auto& [function, count] : records.counts) text += line(function, count);
  } else if (topic == "threads") {
    for (const int64_t id : records.threads_with_context) text += std::to_string(id) + "\n";
  } else if (topic == "devices") {
    for (const auto& entry : sim.contexts) text += std::to_string(entry.second.device) + "\n";
  } else if (topic == "levels") {
    for (const auto& entry : sim.contexts) {
      text += line(std::to_string(entry.first), entry.second.level);
    }
  }
  return text;
}

// Destroyed before the statics of every library that was loaded earlier, as CANN's own are.
struct ExitWatch {
  ~ExitWatch() {
    std::lock_guard lock(state().mutex);
    state().exiting = true;
    write_exit_report();
  }
} exit_watch;

}  // namespace

// No message holds a character that JSON would have to escape.
void write_exit_report() {
  const char* const path = std::getenv("CANN_SIMULATOR_EXIT_REPORT");
  std::FILE* const file = path ? std::fopen(path, "w") : nullptr;
  if (!file) return;
  std::string violations, handles;
  for (const std::string& violation : state().records.violations) {
    violations += (violations.empty() ? "\"" : ", \"") + violation + "\"";
  }
  for (const auto& [kind, live] : live_handles(state())) {
    if (!live) continue;
    handles += (handles.empty() ? "\"" : ", \"") + (kind + ("\": " + std::to_string(live)));
  }
  std::fprintf(file, R"({"init_count": %ld, "violations": [%s], "live_handles": {%s}})",
               static_cast<long>(state().init_count), violations.c_str(), handles.c_str());
  std::fclose(file);
}

// The text is valid until this thread asks again.
extern "C" const char* cannsim_report(const char* topic) {
  std::lock_guard lock(state().mutex);
  return (this_thread().last_report = report(state(), topic)).c_str();
}

}  // namespace cannsim
