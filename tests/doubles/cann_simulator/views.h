// Strided views of device memory. Ops load them into dense row-major bytes and store them back.
#pragma once

#include <cstring>

#include "elements.h"
#include "state.h"

namespace cannsim {

// The number of elements on axes `first` and later.
inline int64_t count(const Shape& shape, size_t first = 0) {
  uint64_t product = 1;
  for (size_t axis = first; axis < shape.size(); ++axis) product *= shape[axis];
  return product;
}

inline bool is_empty(const Tensor& tensor) { return count(tensor.shape) == 0; }

inline Shape row_major(const Shape& shape) {
  Shape strides;
  for (size_t axis = 0; axis < shape.size(); ++axis) strides.push_back(count(shape, axis + 1));
  return strides;
}

// The first axis from which on the view is one dense run.
inline size_t dense_from(const Tensor& tensor) {
  size_t axis = tensor.shape.size();
  while (axis > 0 &&
         (tensor.shape[axis - 1] == 1 || tensor.strides[axis - 1] == count(tensor.shape, axis))) {
    --axis;
  }
  return axis;
}

inline bool is_contiguous(const Tensor& tensor) { return dense_from(tensor) == 0; }

// From the view's first byte to its last.
inline Range extent(const Tensor& tensor) {
  size_t span = 1;
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    span += static_cast<size_t>(tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const size_t size = item_size(tensor.dtype);
  return {tensor.data + tensor.offset * size, is_empty(tensor) ? 0 : span * size};
}

// The offset of every element, in row-major order.
inline Shape offsets(const Shape& shape, const Shape& strides) {
  Shape result(count(shape));
  int64_t filled = 1;
  for (size_t axis = shape.size(); axis-- > 0 && !result.empty(); filled *= shape[axis]) {
    for (int64_t i = filled; i < filled * shape[axis]; ++i) {
      result[i] = result[i - filled] + strides[axis];
    }
  }
  return result;
}

inline Tensor at_least_1d(Tensor tensor) {
  if (tensor.rank() == 0) tensor.shape = tensor.strides = {1};
  return tensor;
}

inline Tensor narrow(Tensor tensor, int64_t axis, int64_t start, int64_t length) {
  tensor.offset += start * tensor.strides[axis];
  tensor.shape[axis] = length;
  return tensor;
}

inline Tensor expand(Tensor tensor, const Shape& shape) {
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) tensor.strides[axis] = 0;
  }
  tensor.strides.insert(tensor.strides.begin(), shape.size() - tensor.shape.size(), 0);
  tensor.shape = shape;
  return tensor;
}

inline void transfer(const Tensor& tensor, uint8_t* dense, bool to_device) {
  if (is_empty(tensor)) return;
  const size_t outer = dense_from(tensor), size = item_size(tensor.dtype);
  const size_t run = count(tensor.shape, outer) * size;
  uint8_t* const base = storage(extent(tensor));
  const Shape outer_shape(tensor.shape.begin(), tensor.shape.begin() + outer);
  for (const int64_t offset : offsets(outer_shape, tensor.strides)) {
    uint8_t* const device = base + offset * size;
    std::memcpy(to_device ? device : dense, to_device ? dense : device, run);
    dense += run;
  }
}

inline Bytes load(const Tensor& tensor, int dtype) {
  Bytes values(count(tensor.shape) * item_size(tensor.dtype));
  transfer(tensor, values.data(), false);
  return cast(std::move(values), tensor.dtype, dtype);
}

inline void store(const Tensor& tensor, Bytes values, int dtype) {
  transfer(tensor, cast(std::move(values), dtype, tensor.dtype).data(), true);
}

inline void copy_view(const Tensor& from, const Tensor& to) {
  store(to, load(from, from.dtype), from.dtype);
}

}  // namespace cannsim
