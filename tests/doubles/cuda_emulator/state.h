// What the driver, the compiler and the bridge share.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#define EXPORT extern "C" [[gnu::visibility("default")]]
// Returns the status of `call`, unless that is success.
#define TRY(call) \
  if (int status = (call)) return status
// The same for the caller's mistakes, which are recorded.
#define REQUIRE(condition, status, mistake) \
  if (!(condition)) return Violate(mistake), status

constexpr int kMostDevices = 8;

// _control.py has the same layout, and writes it between calls.
struct Switches {
  unsigned misaligned = 0;  // A bit for each of a call's buffers.
  int device = 0, device_count = 2, ignores_aliases = 0, has_collectives = 1, builds_at_once = 0;
  int architectures[kMostDevices] = {80, 80, 80, 80, 80, 80, 80, 80};
  int compiler_architectures[32] = {75, 80, 86, 89, 90, 100, 120};  // Ends at the first zero.
};

struct Records {
  std::map<std::string, int> calls, failures;
  std::string violations;  // Each ends with a form feed.
  std::mt19937_64 random;
};

// The address of a member is the handle.
struct Device {
  char context, stream;
};

struct State {
  std::mutex mutex;  // Guards the records.
  Records records;
  Switches switches;
  Device devices[kMostDevices];
  std::string cache, compile_command;
};

// One call of a handler, which has its own view of the stream and of device memory.
struct Call {
  struct Span {
    uintptr_t start, size;
  };
  struct Work {
    std::function<void()> run;
    bool writes_host = false;
  };

  int device;
  bool capturing;
  bool executing = true;  // Or else in the initialize stage.
  std::vector<Span> memory = {};
  std::vector<Work> queue = {};
  int fault = 0;  // Once a kernel faults, nothing more runs.
};

struct Thread {
  const char* entry_point = "";
  std::vector<int> contexts;  // A stack of device numbers.
  int capture_mode = 0;
  Call* call = nullptr;
};

inline State& state = *new State;  // XLA's threads may outlive static destructors.
inline thread_local Thread thread;

// An image is one of these, an architecture, a space, the path of a shared object and a NUL.
// Like a real cubin, ours does not survive being taken for a C string.
inline const std::string kCubin("\177ELF\0", 5), kPtx = "//PTX";

// Counts a call, and returns the failure that was injected for it, or 0.
int Enter(const char* entry_point);
void Violate(const std::string& mistake);
// Builds the shared object that an image names, unless it exists. Returns NVRTC's status.
int Build(const std::string& object, std::string& log);
// Runs the queued work, and returns its fault or 0.
int Drain(Call& call);
