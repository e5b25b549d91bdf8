#include "ops/index.h"

#include <algorithm>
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
  const bool wide = buffer.dtype == Dtype::kInt64 || buffer.dtype == Dtype::kUint64;
  Require(wide || buffer.dtype == Dtype::kInt32 || buffer.dtype == Dtype::kUint32,
          "indices of 32 or 64 bits");
  return {buffer.data, wide};
}

std::string DescribeCoordinates(const std::vector<int64_t>& coordinates) {
  std::string text;
  for (const int64_t coordinate : coordinates) {
    text += (text.empty() ? "" : ", ") + std::to_string(coordinate);
  }
  return coordinates.size() == 1 ? text : "(" + text + ")";
}

std::string DescribePosition(const Buffer& buffer, int64_t position, int64_t hidden_axes) {
  std::vector<int64_t> coordinates;
  for (int64_t axis = 0; axis < buffer.rank; ++axis) {
    if (axis < hidden_axes && buffer.dims[axis] == 1) continue;
    coordinates.push_back(position / buffer.Count(axis + 1, buffer.rank) % buffer.dims[axis]);
  }
  return DescribeCoordinates(coordinates);
}

void ThrowOutOfRange(const Buffer& buffer, int64_t position, const std::string& place,
                     int64_t bound) {
  throw std::invalid_argument(
      "index " + DescribeValue(IdsOf(buffer)[position], buffer.dtype) + " at position " + place +
      " is out of range for an axis of size " + std::to_string(bound) +
      ". Pass out_of_range=\"ignore\" to skip such indices (padding, or a branch that vmap runs "
      "anyway), or \"wrap\" to take them modulo the size.");
}

Index::Index(const Call& call, const Buffer& buffer, int64_t bound, int64_t hidden_axes)
    : buffer_(buffer),
      bound_(bound),
      hidden_axes_(hidden_axes),
      raises_(call.Text("out_of_range") == "raise"),
      ids_(IdsOf(buffer)) {
  Require(bound >= 0, "an axis size that is not negative");
  if (buffer.dtype == Dtype::kUint32 && bound > std::numeric_limits<int32_t>::max()) {
    const auto* ids = reinterpret_cast<const uint32_t*>(buffer.data);
    widened_.assign(ids, ids + buffer.size());
    ids_ = {widened_.data(), true};
  }
}

void Index::Check(int64_t begin, int64_t end) const {
  if (!raises_) return;
  const int64_t position = ids_.Visit([&](const auto* ids) {
    const auto is_bad = [bound = bound_](int64_t id) { return !InRange(id, bound); };
    return std::find_if(ids + begin, ids + end, is_bad) - ids;
  });
  if (position == end) return;
  ThrowOutOfRange(buffer_, position, DescribePosition(buffer_, position, hidden_axes_), bound_);
}

}  // namespace jax_aclnn
