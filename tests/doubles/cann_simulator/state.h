// What the simulated runtime remembers, and the frame around every exported call.
// Each CANN function X is defined as cannsim_X; the libraries with real names forward to it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace cannsim {

extern const int kVersion;  // 81, 85 or 90: each root's core is linked with its own

// Both are pointers in the C ABI. Their values are never mapped on the host and never reused, so
// a dereference crashes and a stale one is always recognised.
using Handle = uintptr_t;
using Address = uintptr_t;
constexpr Handle kFirstHandle = 0x00C0'0000'0000'0000;
constexpr Address kFirstAddress = 0x00D0'0000'0000'0040;

using Shape = std::vector<int64_t>;
using Bytes = std::vector<uint8_t>;

// Repeated, this byte is a large number in every dtype, so no tolerance mistakes it for zero.
constexpr uint8_t kGarbage = 0x7B;

enum Status {
  kAclInvalidParam = 100000,
  kAclUninitialized = 100001,
  kAclRepeatInitialize = 100002,
  kAclRepeatFinalize = 100037,
  kRtParamInvalid = 107000,
  kRtInvalidDevice = 107001,
  kRtContextNull = 107002,
  kRtStreamContext = 107003,
  kNnNullptr = 161001,
  kNnInvalid = 161002,
  kRtNotSupported = 207000,
  kRtOutOfMemory = 207001,
  kRtNoDevice = 207004,
  kNnRuntime = 361001,
  kRtVectorCoreFault = 507035,
  kRtDriver = 507899,
  kNnInner = 561000,
  kNnNoKernel = 561003,
  kNnInnerNullptr = 561103,
};

struct Failure {
  int status;
  std::string message;
};

struct Range {
  Address start;
  size_t size;
  bool overlaps(Range other) const {
    return size && other.size && start < other.start + other.size && other.start < start + size;
  }
};

struct Tensor {
  Shape shape, strides;
  int dtype;
  int64_t offset;
  Address data;
  int64_t rank() const { return shape.size(); }
};

struct Scalar {
  int dtype;
  Bytes value;
};

// The result of phase 1. Without `run`, the op succeeds and does nothing.
struct Plan {
  std::vector<Tensor> reads{}, writes{};
  std::function<void()> run{};
  bool needs_workspace = true;
  bool has_kernel = true;
  uint64_t fixed_workspace = 0;  // replaces the usual size
  bool unordered = false;
  int64_t scans = 0;
};

struct Executor {
  std::string op;
  Plan plan;
  uint64_t workspace_size;
  std::vector<Handle> descriptors;
  int thread;
  bool repeatable = false;
};

struct Task {
  const char* function;
  std::vector<Range> reads, writes;
  std::function<void()> run;
};

// A context's default stream is filed under the context's own handle.
struct Stream {
  Handle context;
  std::vector<Task> queue{};
};

struct Context {
  int device;
  int64_t level = 0;  // of determinism
};

struct Device {
  Handle default_context = 0;
  int references = 0;  // aclrtSetDevice calls
  Failure fault{};     // stays until the device's last context goes
};

struct Allocation {
  std::unique_ptr<uint8_t[]> storage;
  size_t size;
  int device;  // kHost for pinned memory
  // For each chunk, whether it counts as garbage but has not been filled yet.
  Bytes unfilled{};
};
constexpr int kHost = -1;

struct Thread {
  Handle context = 0;
  std::string errors, last_read, last_report;
};

struct Injection {
  std::string function;  // empty matches every call
  int64_t countdown;
  int status;
  bool repeat;
};

// What Simulator.clear forgets.
struct Records {
  std::vector<const char*> log;
  std::map<const char*, int64_t> counts;
  std::vector<std::string> violations;
  std::string flag_writes;
  std::set<int64_t> threads_with_context;
  int64_t unordered_sums = 0, scatter_scans = 0, bytes_to_device = 0, bytes_to_host = 0;
};

struct State {
  std::mutex mutex;
  std::string chip = "Ascend910B2";
  int64_t device_count = 1, memory_limit = int64_t{8} << 30;
  int64_t init_count = 0;
  int64_t level = 0;  // of determinism
  bool exiting = false;

  Handle next_handle = kFirstHandle;
  Address next_address = kFirstAddress;
  int64_t device_bytes = 0, peak_device_bytes = 0;
  std::map<int, Thread> threads;
  std::map<int, Device> devices;
  std::map<Handle, Context> contexts;
  std::map<Handle, Stream> streams;
  std::map<Address, Allocation> allocations;
  std::map<Handle, Tensor> tensors;
  std::map<Handle, Scalar> scalars;
  std::map<Handle, Shape> int_arrays;
  std::map<Handle, std::vector<Handle>> tensor_lists;
  std::map<Handle, Executor> executors;

  const char* function = "";        // the call, or the queued task, in progress
  std::vector<Handle> descriptors;  // those that the call has looked up so far
  Records records;
  std::vector<Injection> injections;
};

// control.cc
State& state();
int thread_id();
inline Thread& this_thread() { return state().threads[thread_id()]; }
inline Handle new_handle() { return state().next_handle += 16; }

// Ends the call with a status that CANN documents for the mistake.
void require(bool condition, int status, const char* message);
// Records a mistake that CANN would not report, and carries on.
void expect(bool condition, const char* message);
// Records such a mistake and ends the call, where carrying on is impossible.
void insist(bool condition, int status, const char* message);

int begin_call(const char* symbol);  // the injected status, or 0
int record_current_exception();      // its status

// Logs and runs one exported call. An injected failure runs `on_injected` in place of `body`.
template <class Body, class OnInjected>
int call(const char* symbol, Body body, OnInjected on_injected) {
  std::lock_guard lock(state().mutex);
  try {
    if (const int status = begin_call(symbol)) {
      on_injected();
      require(false, status, "injected failure");
    }
    body();
    return 0;
  } catch (...) {
    return record_current_exception();
  }
}

template <class Body>
int call(const char* symbol, Body body) {
  return call(symbol, body, [] {});
}

// A call that releases something does so even when it reports an injected failure.
template <class Body>
int releasing_call(const char* symbol, Body body) {
  return call(symbol, body, body);
}

// chips.cc
enum class Chip { kA2, k950, k910, k310P, k310B };  // A3 behaves as A2
Chip chip();
inline bool has_bfloat16() { return chip() == Chip::kA2 || chip() == Chip::k950; }
bool chip_has(const std::string& op);
size_t stream_limit();

// determinism.cc
int64_t determinism_level();

// lifetime.cc
void require_initialized();

// reports.cc
void write_exit_report();

// runtime.cc
int current_device(int status_without_context = kRtContextNull);
int healthy_device();  // the current one, unless a fault sticks to it
void close_context(Handle context);
Stream& find_stream(Handle stream);
bool drain(Stream& stream);  // false after a fault

// memory.cc
Allocation* find_allocation(Range range);  // null unless one live allocation holds all of it
uint8_t* storage(Range range);             // a device fault unless it is live
void spoil(Range range);                   // turns live device memory into garbage

}  // namespace cannsim
