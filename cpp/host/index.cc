#include "host/index.h"

#include <algorithm>
#include <atomic>
#include <limits>

namespace jax_aclnn {
namespace {

std::string DescribeValue(int64_t id, Dtype dtype) {
  if (dtype == Dtype::kUint32) return std::to_string(static_cast<uint32_t>(id));
  if (dtype == Dtype::kUint64) return std::to_string(static_cast<uint64_t>(id));
  return std::to_string(id);
}

}  // namespace

Ids IdsOf(const Buffer& buffer) {
  RequireIdDtype(buffer);
  return {.data = buffer.data, .wide = buffer.element_bytes() == 8};
}

std::string DescribeCoordinates(const std::vector<int64_t>& coordinates) {
  std::string text;
  for (const int64_t coordinate : coordinates) {
    text += (text.empty() ? "" : ", ") + std::to_string(coordinate);
  }
  return coordinates.size() == 1 ? text : "(" + text + ")";
}

std::vector<int64_t> CoordinatesOf(const Buffer& buffer, int64_t position, int64_t hidden_axes) {
  std::vector<int64_t> coordinates;
  for (int64_t axis = 0; axis < buffer.rank; ++axis) {
    if (axis < hidden_axes && buffer.dims[axis] == 1) continue;
    coordinates.push_back(position / buffer.Count(axis + 1, buffer.rank) % buffer.dims[axis]);
  }
  return coordinates;
}

std::string DescribePosition(const Buffer& buffer, int64_t position, int64_t hidden_axes) {
  return DescribeCoordinates(CoordinatesOf(buffer, position, hidden_axes));
}

std::string OfFeature(std::string_view names, int64_t number) {
  for (; number > 0; --number) names.remove_prefix(names.find('\n') + 1);
  return " of feature " + std::string(names.substr(0, names.find('\n')));
}

void ThrowOutOfRange(const Buffer& buffer, int64_t position, const std::string& place,
                     int64_t bound) {
  throw IndexError("index " + DescribeValue(IdsOf(buffer)[position], buffer.dtype) +
                   " at position " + place + " is out of range for an axis of size " +
                   std::to_string(bound));
}

Index::Index(const IndexArg& arg) : arg_(arg), ids_(IdsOf(arg.buffer)) {
  const Buffer& buffer = arg.buffer;
  if (buffer.dtype == Dtype::kUint32 && arg.bound > std::numeric_limits<int32_t>::max()) {
    const auto* ids = reinterpret_cast<const uint32_t*>(buffer.data);
    widened_.assign(ids, ids + buffer.size());
    ids_ = {.data = widened_.data(), .wide = true};
  }
}

// In this loop, which is vectorised, the top bit is set by an id below the least or above the last.
bool AllInRange(Ids ids, int64_t count, int64_t bound, int least) {
  return ids.Visit([=]<typename Id>(const Id* typed) {
    using Bits = std::make_unsigned_t<Id>;
    const Bits first = least,
               last = std::min<int64_t>(bound - 1, std::numeric_limits<Id>::max() + least);
    Bits signs = 0;
    for (int64_t k = 0; k < count; ++k) signs |= (typed[k] - first) | (last - typed[k]);
    return static_cast<Id>(signs) >= 0;
  });
}

int64_t FirstBadId(Ids ids, Dtype dtype, int64_t begin, int64_t end, int64_t bound,
                   OutOfRange mode) {
  const int least = Pads(dtype, mode) ? -1 : 0;
  if (mode == OutOfRange::kIgnore || AllInRange(ids + begin, end - begin, bound, least)) return end;
  while (begin < end && least <= ids[begin] && ids[begin] < bound) ++begin;
  return begin;
}

void Index::Check(const Workers& workers) const {
  if (arg_.out_of_range == OutOfRange::kIgnore) return;
  std::atomic<bool> all_valid = true;
  ParallelFor(workers, arg_.buffer.size(), GrainFor(1), [&](int64_t begin, int64_t end) {
    if (FirstBadId(ids_, arg_.buffer.dtype, begin, end, arg_.bound, arg_.out_of_range) < end)
      all_valid = false;
  });
  if (!all_valid) Check(0, arg_.buffer.size());
}

void Index::Check(int64_t begin, int64_t end) const {
  const int64_t position =
      FirstBadId(ids_, arg_.buffer.dtype, begin, end, arg_.bound, arg_.out_of_range);
  if (position == end) return;
  ThrowOutOfRange(arg_.buffer, position, DescribePosition(arg_.buffer, position, arg_.hidden_axes),
                  arg_.bound);
}

}  // namespace jax_aclnn
