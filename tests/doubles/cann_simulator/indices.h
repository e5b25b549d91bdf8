// What the ops that take indices share. Index values are first looked at when the stream runs.
#pragma once

#include <algorithm>

#include "two_phase.h"

namespace cannsim {

constexpr const char* kBadIndex = "an index is out of range";

inline Shape load_indices(const Tensor& index, bool narrow_to_int32 = false) {
  Bytes wide = load(index, kInt64);
  Shape values(as<int64_t>(wide), as<int64_t>(wide) + count(index.shape));
  if (narrow_to_int32) {
    expect(std::all_of(values.begin(), values.end(), [](int64_t i) { return i == int32_t(i); }),
           "an index was narrowed to int32");
    for (int64_t& value : values) value = static_cast<int32_t>(value);
  }
  return values;
}

inline void wrap_negatives(Shape& indices, int64_t n) {
  for (int64_t& index : indices) index += index < 0 ? n : 0;
}

inline bool all_within(const Shape& indices, int64_t n) {
  return std::all_of(indices.begin(), indices.end(), [&](int64_t i) { return i >= 0 && i < n; });
}

// Where each index points in a dense array of `shape`, or -1 if it is out of range.
inline Shape element_positions(const Shape& indices, const Shape& index_shape, const Shape& shape,
                               int64_t dim) {
  Shape strides = row_major(shape);
  const int64_t step = strides[dim];
  strides[dim] = 0;
  Shape positions = offsets(index_shape, strides);
  for (size_t i = 0; i < positions.size(); ++i) {
    const bool valid = indices[i] >= 0 && indices[i] < shape[dim];
    positions[i] = valid ? positions[i] + indices[i] * step : -1;
  }
  return positions;
}

inline void check_fits_off_dim(const Tensor& index, const Tensor& other, int64_t dim) {
  for (int64_t axis = 0; axis < index.rank(); ++axis) {
    check(axis == dim || index.shape[axis] <= other.shape[axis], "index is too large on an axis");
  }
}

inline void expect_separate(const Tensor& source, const Tensor& target) {
  expect(!extent(source).overlaps(extent(target)), "the source overlaps what is updated in place");
}

// Checks that `slices` is `self` with one entry along `dim` for each index. Returns dim, made
// non-negative, and raises both tensors to rank 1.
inline int64_t check_slices(Tensor& self, int64_t dim, const Tensor& index, Tensor& slices) {
  check_dtype(index, kIndices);
  check(index.rank() <= 1, "index has more than one dimension");
  check(slices.dtype == self.dtype, "self and the slices differ in dtype");
  for (Tensor* tensor : {&self, &slices}) check_rank(*tensor = at_least_1d(*tensor));
  dim = check_dim(dim, self);
  Shape expected = self.shape;
  expected[dim] = count(index.shape);
  check(slices.shape == expected, "the slices do not match self and index");
  return dim;
}

// Where each dense run of those slices starts in an array of `shape`. A bad index is a fault.
inline Shape slice_starts(const Shape& shape, int64_t dim, const Tensor& index) {
  const int64_t n = shape[dim], inner = count(shape, dim + 1);
  const Shape indices = load_indices(index);
  insist(all_within(indices, n), kRtVectorCoreFault, kBadIndex);
  Shape starts;
  for (int64_t block = 0; block < count(shape); block += n * inner) {
    for (const int64_t slice : indices) starts.push_back(block + slice * inner);
  }
  return starts;
}

}  // namespace cannsim
