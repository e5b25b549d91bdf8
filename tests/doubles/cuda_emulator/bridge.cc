// Lets XLA's CPU platform call a handler that was written for its CUDA platform.
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <cstring>
#include <list>
#include <utility>

#include "state.h"
#include "xla/ffi/api/c_api.h"

namespace {

constexpr size_t kInPlace = size_t{1} << 30, kGuard = 256;
constexpr char kPoison = 0x7B, kGuardByte = 0x5C;

size_t ElementSize(XLA_FFI_DataType dtype) {
#define IS(name) (dtype == XLA_FFI_DataType_##name)
  if (IS(TOKEN)) return 0;
  if (IS(C128)) return 16;
  if (IS(S64) || IS(U64) || IS(F64) || IS(C64)) return 8;
  if (IS(S32) || IS(U32) || IS(F32)) return 4;
  return IS(S16) || IS(U16) || IS(F16) || IS(BF16) ? 2 : 1;
}

// The device's copy of one of XLA's buffers, between guards, at an odd multiple of `alignment`.
class Allocation {
 public:
  Allocation(char* host, size_t size, size_t alignment, std::string name, bool is_operand)
      : host(host), size(size), name_(std::move(name)), block_(size + 2 * kGuard + 32, kGuardByte) {
    data = block_.data() + kGuard;
    while (uintptr_t(data) % (2 * alignment) != alignment) ++data;
    is_operand ? std::memcpy(data, host, size) : std::memset(data, kPoison, size);
    ASAN_POISON_MEMORY_REGION(block_.data(), block_.size());
    ASAN_UNPOISON_MEMORY_REGION(data, size);
  }

  void CopyBack() {
    ASAN_UNPOISON_MEMORY_REGION(block_.data(), block_.size());
    if (std::count(data - kGuard, data, kGuardByte) != kGuard) Violate("a write before " + name_);
    char* end = data + size;
    if (std::count(end, end + kGuard, kGuardByte) != kGuard) Violate("a write beyond " + name_);
    if (is_result) std::memcpy(host, data, size);
    if (!is_result && std::memcmp(snapshot.empty() ? host : snapshot.data(), data, size))
      Violate("a write to " + name_);
  }

  char *host, *data;
  size_t size;
  bool is_result = false;
  std::string snapshot;  // Of an operand whose host memory a result will overwrite.

 private:
  std::string name_;
  std::string block_;
};

// A call's buffers, as its handler sees them.
struct Staging {
  std::list<Allocation> allocations;
  std::list<XLA_FFI_Buffer> buffers;

  std::vector<void*> Add(Call& call, void** originals, int64_t count, bool results) {
    std::vector<void*> staged;
    for (int64_t i = 0; i < count; ++i) {
      auto& buffer = buffers.emplace_back(*static_cast<XLA_FFI_Buffer*>(originals[i]));
      staged.push_back(&buffer);
      size_t element = ElementSize(buffer.dtype), size = element;
      for (int64_t d = 0; d < buffer.rank; ++d) size *= buffer.dims[d];
      if (size == 0) {
        buffer.data = nullptr;
        continue;
      }
      if (size < kInPlace) {
        auto same = [&](Allocation& a) { return a.host == buffer.data && a.size == size; };
        auto found = std::find_if(allocations.begin(), allocations.end(), same);
        if (results && state.switches.ignores_aliases && found != allocations.end()) {
          found->snapshot.assign(found->host, size);
          found = allocations.end();
        }
        if (found == allocations.end()) {
          const bool misaligned = state.switches.misaligned >> (buffers.size() - 1) % 32 & 1;
          found = allocations.emplace(
              found, static_cast<char*>(buffer.data), size, misaligned ? element : 16,
              (results ? "result " : "operand ") + std::to_string(i), !results);
        }
        found->is_result = results;
        buffer.data = found->data;
      }
      call.memory.push_back({uintptr_t(buffer.data), size});
    }
    return staged;
  }
};

XLA_FFI_Error* Execute(XLA_FFI_Handler* handler, XLA_FFI_Handler* initialize,
                       const XLA_FFI_CallFrame& original, Call call) {
  Staging staging;
  auto operands = staging.Add(call, original.args.args, original.args.size, false);
  auto results = staging.Add(call, original.rets.rets, original.rets.size, true);
  XLA_FFI_Api api = *original.api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &state.devices[thread.call->device].stream;
    return nullptr;
  };
  XLA_FFI_CallFrame frame = original;
  frame.api = &api, frame.args.args = operands.data(), frame.rets.rets = results.data();

  std::fenv_t environment;  // XLA's CPU threads flush denormals.
  std::fegetenv(&environment);
  std::fesetenv(FE_DFL_ENV);
  Thread outside = std::exchange(thread, {});
  thread.call = &call;
  thread.contexts = {call.device};
  XLA_FFI_Error* error = nullptr;
  if (initialize) {
    Call early = {.device = call.device, .capturing = false, .executing = false};
    XLA_FFI_CallFrame early_frame = original;  // Its addresses are not the device's.
    early_frame.api = &api;
    early_frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
    thread.call = &early;
    error = initialize(&early_frame);
    thread.call = &call;
  }
  if (!error) error = handler(&frame);

  thread.entry_point = "handler";
  if (thread.contexts != std::vector{call.device}) Violate("the current context was left changed");
  if (thread.capture_mode != 0) Violate("the capture mode was left changed");
  // The target of such a copy may be gone by now.
  if (std::erase_if(call.queue, [](Call::Work& work) { return work.writes_host; }) && !error) {
    Violate("a copy to the host was not synchronised");
  }
  if (Drain(call) && !error) {
    XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                      "an emulated kernel faulted", XLA_FFI_Error_Code_INTERNAL};
    error = api.XLA_FFI_Error_Create(&args);
  }
  thread.entry_point = "handler";
  for (Allocation& allocation : staging.allocations) allocation.CopyBack();
  thread = outside;
  std::fesetenv(&environment);
  return error;
}

// A handler is a bare function pointer, so each needs a function of its own, and a slot.
struct Slot {
  XLA_FFI_Handler *handler, *initialize;
  std::atomic<bool> captured;
} slots[128];

[[gnu::noinline]] XLA_FFI_Error* Forward(Slot& slot, XLA_FFI_CallFrame* frame) {
  auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Error* error = slot.handler(frame);
    slot.captured = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata->traits &
                    XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
    return error;
  }
  return Execute(slot.handler, slot.initialize, *frame, {state.switches.device, slot.captured});
}

template <size_t... kSlot>
constexpr std::array<XLA_FFI_Handler*, sizeof...(kSlot)> Bridges(std::index_sequence<kSlot...>) {
  return {[](XLA_FFI_CallFrame* frame) { return Forward(slots[kSlot], frame); }...};
}

}  // namespace

// Null if all the slots are taken.
EXPORT XLA_FFI_Handler* emulator_bridge(XLA_FFI_Handler* handler, XLA_FFI_Handler* initialize) {
  std::lock_guard lock(state.mutex);
  for (size_t i = 0; i < std::size(slots); ++i) {
    if (!slots[i].handler) slots[i].handler = handler, slots[i].initialize = initialize;
    if (slots[i].handler == handler)
      return Bridges(std::make_index_sequence<std::size(slots)>())[i];
  }
  return nullptr;
}
