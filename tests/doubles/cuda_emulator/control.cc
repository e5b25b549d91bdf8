// The records, and Python's access to them.
#include "state.h"

int Enter(const char* entry_point) {
  thread.entry_point = entry_point;
  std::lock_guard lock(state.mutex);
  ++state.records.calls[entry_point];
  auto failure = state.records.failures.extract(entry_point);
  return failure ? failure.mapped() : 0;
}

void Violate(const std::string& mistake) {
  std::lock_guard lock(state.mutex);
  state.records.violations += thread.entry_point + (": " + mistake) + '\f';
}

EXPORT Switches* emulator_open(const char* cache, const char* compile_command) {
  state.cache = cache;
  state.compile_command = compile_command;
  return &state.switches;
}

EXPORT void emulator_clear() {
  std::lock_guard lock(state.mutex);
  state.records = {};
  state.switches = {};
}

EXPORT void emulator_fail(const char* entry_point, int status) {
  std::lock_guard lock(state.mutex);
  state.records.failures[entry_point] = status;
}

// The violations, and then the counts. The text lasts until this thread asks again.
EXPORT const char* emulator_report() {
  static thread_local std::string text;
  std::lock_guard lock(state.mutex);
  text = state.records.violations;
  for (auto& [name, count] : state.records.calls) text += name + ' ' + std::to_string(count) + '\n';
  return text.c_str();
}
