// Device and pinned memory: allocation, copies and fills.
#include <algorithm>
#include <cstring>
#include <utility>

#include "state.h"

namespace cannsim {
namespace {

enum CopyKind { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice, kByAddress };

// Garbage is written a chunk at a time, on first use, so that a large workspace costs little.
constexpr size_t kChunk = 16384;

bool on_device(Address address) { return address >= kFirstHandle; }

bool is_pageable(Range range) { return !on_device(range.start) && !find_allocation(range); }

bool queued_work_touches(Range range, bool count_reads) {
  const auto any = [&](const std::vector<Range>& ranges) {
    return std::any_of(ranges.begin(), ranges.end(), [&](Range r) { return r.overlaps(range); });
  };
  for (const auto& entry : state().streams) {
    for (const Task& task : entry.second.queue) {
      if (any(task.writes) || (count_reads && any(task.reads))) return true;
    }
  }
  return false;
}

void release(Address address, bool device) {
  current_device();
  require(address, kAclInvalidParam, "the pointer is null");
  const auto found = state().allocations.find(address);
  insist(found != state().allocations.end() && on_device(address) == device, kRtParamInvalid,
         "not the start of a live allocation of this kind");
  expect(!queued_work_touches({address, found->second.size}, true),
         "queued work still uses this memory");
  if (device) state().device_bytes -= found->second.size;
  state().allocations.erase(found);
}

void check_bounds(Range range) {
  insist(!on_device(range.start) || find_allocation(range), kRtParamInvalid,
         "the device range is not inside one live allocation");
}

void check_copy(Range to, size_t capacity, Range from, int kind) {
  healthy_device();
  require(to.start && from.start, kAclInvalidParam, "a pointer is null");
  require(kind >= kHostToHost && kind <= kByAddress, kAclInvalidParam, "unknown kind");
  require(to.size <= capacity, kRtParamInvalid, "count is larger than destMax");
  if (to.size == 0) return;
  expect(kind == kByAddress || kind == on_device(to.start) + 2 * on_device(from.start),
         "kind does not match the addresses");
  expect(!to.overlaps(from), "source and destination overlap");
  check_bounds(to);
  check_bounds(from);
}

void copy_bytes(Range to, Range from) {
  const auto resolve = [](Range range) {
    return on_device(range.start) ? storage(range) : reinterpret_cast<uint8_t*>(range.start);
  };
  if (to.size) std::memmove(resolve(to), resolve(from), to.size);
  if (on_device(to.start) == on_device(from.start)) return;
  Records& records = state().records;
  (on_device(to.start) ? records.bytes_to_device : records.bytes_to_host) += to.size;
}

// Whether there is anything to fill.
bool check_fill(Range range, size_t capacity) {
  healthy_device();
  if (range.size == 0) return false;
  require(range.start, kAclInvalidParam, "the pointer is null");
  require(range.size <= capacity, kRtParamInvalid, "count is larger than maxCount");
  insist(find_allocation(range), kRtParamInvalid, "the range is not inside one live allocation");
  return true;
}

std::pair<Allocation*, size_t> locate(Range range) {
  auto found = state().allocations.upper_bound(range.start);
  if (found == state().allocations.begin()) return {};
  auto& [start, allocation] = *--found;
  const size_t offset = range.start - start;
  if (offset > allocation.size || range.size > allocation.size - offset) return {};
  return {&allocation, offset};
}

}  // namespace

Allocation* find_allocation(Range range) { return locate(range).first; }

uint8_t* storage(Range range) {
  const auto [allocation, offset] = locate(range);
  insist(allocation, kRtVectorCoreFault, "the memory is not allocated");
  if (allocation->device == kHost) return reinterpret_cast<uint8_t*>(range.start);
  uint8_t* const base = allocation->storage.get();
  for (size_t at = offset / kChunk * kChunk; at < offset + range.size; at += kChunk) {
    if (std::exchange(allocation->unfilled[at / kChunk], false)) {
      std::memset(base + at, kGarbage, std::min(kChunk, allocation->size - at));
    }
  }
  return base + offset;
}

void spoil(Range range) {
  const auto [allocation, offset] = locate(range);
  insist(allocation, kRtVectorCoreFault, "the memory is not allocated");
  for (size_t at = offset, end = offset + range.size, length; at < end; at += length) {
    length = std::min(kChunk - at % kChunk, end - at);
    if (length == kChunk) {
      allocation->unfilled[at / kChunk] = true;
    } else {
      std::memset(allocation->storage.get() + at, kGarbage, length);
    }
  }
}

extern "C" {

int cannsim_aclrtMalloc(Address* address, size_t size, int policy) {
  return call(__func__, [&] {
    State& sim = state();
    const int device = healthy_device();
    require(address && size, kAclInvalidParam, "devPtr is null or size is 0");
    require(policy >= 0 && policy <= 5, kAclInvalidParam, "unknown policy");
    const size_t available = std::max<int64_t>(sim.memory_limit - sim.device_bytes, 0);
    require(size <= available, kRtOutOfMemory, "out of device memory");
    sim.allocations[sim.next_address] = {std::unique_ptr<uint8_t[]>(new uint8_t[size]), size,
                                         device, Bytes(size / kChunk + 1, true)};
    *address = sim.next_address;
    sim.next_address += (size / 4096 + 2) * 4096;  // stays 64-byte aligned, and no better
    sim.device_bytes += size;
    sim.peak_device_bytes = std::max(sim.peak_device_bytes, sim.device_bytes);
  });
}

int cannsim_aclrtMallocHost(Address* address, size_t size) {
  return call(__func__, [&] {
    healthy_device();
    require(address && size, kAclInvalidParam, "hostPtr is null or size is 0");
    require(size < kFirstHandle, kRtOutOfMemory, "out of host memory");
    std::unique_ptr<uint8_t[]> bytes(new uint8_t[size + 63]);
    std::memset(bytes.get(), kGarbage, size + 63);
    *address = (reinterpret_cast<Address>(bytes.get()) + 63) / 64 * 64;
    state().allocations[*address] = {std::move(bytes), size, kHost};
  });
}

int cannsim_aclrtFree(Address address) {
  return releasing_call(__func__, [&] { release(address, true); });
}

int cannsim_aclrtFreeHost(Address address) {
  return releasing_call(__func__, [&] { release(address, false); });
}

int cannsim_aclrtMemcpy(Address dst, size_t capacity, Address src, size_t count, int kind) {
  return call(__func__, [&] {
    const Range to{dst, count}, from{src, count};
    check_copy(to, capacity, from, kind);
    expect(!queued_work_touches(to, true) && !queued_work_touches(from, false),
           "the copy races with queued work");
    copy_bytes(to, from);
  });
}

int cannsim_aclrtMemcpyAsync(Address dst, size_t capacity, Address src, size_t count, int kind,
                             Handle handle) {
  return call(__func__, [&] {
    const Range to{dst, count}, from{src, count};
    Stream& stream = find_stream(handle);
    check_copy(to, capacity, from, kind);
    if (count == 0) return;
    require(on_device(dst) || on_device(src), kRtNotSupported, "host to host is not supported");
    expect(!on_device(dst) || !on_device(src) || (dst | src) % 64 == 0,
           "a device-to-device copy needs 64-byte aligned addresses");
    if (is_pageable(to) || is_pageable(from)) {
      // The copy is done on return, and so is all that came before it.
      if (drain(stream)) copy_bytes(to, from);
    } else {
      stream.queue.push_back({state().function, {from}, {to}, [=] { copy_bytes(to, from); }});
    }
  });
}

int cannsim_aclrtMemset(Address address, size_t capacity, int32_t value, size_t count) {
  return call(__func__, [&] {
    const Range range{address, count};
    if (!check_fill(range, capacity)) return;
    expect(!queued_work_touches(range, true), "the fill races with queued work");
    std::memset(storage(range), value, count);
  });
}

int cannsim_aclrtMemsetAsync(Address address, size_t capacity, int32_t value, size_t count,
                             Handle handle) {
  return call(__func__, [&] {
    const Range range{address, count};
    Stream& stream = find_stream(handle);
    if (!check_fill(range, capacity)) return;
    stream.queue.push_back(
        {state().function, {}, {range}, [=] { std::memset(storage(range), value, count); }});
  });
}

}  // extern "C"
}  // namespace cannsim
