// The ops that take indices. Their values are first looked at when the stream runs.
#include <algorithm>

#include "two_phase.h"

namespace cannsim {
namespace {

constexpr const char* kBadIndex = "an index is out of range";

Shape load_indices(const Tensor& index, bool narrow_to_int32 = false) {
  Bytes wide = load(index, kInt64);
  Shape values(as<int64_t>(wide), as<int64_t>(wide) + count(index.shape));
  if (narrow_to_int32) {
    expect(std::all_of(values.begin(), values.end(), [](int64_t i) { return i == int32_t(i); }),
           "an index was narrowed to int32");
    for (int64_t& value : values) value = static_cast<int32_t>(value);
  }
  return values;
}

void wrap_negatives(Shape& indices, int64_t n) {
  for (int64_t& index : indices) index += index < 0 ? n : 0;
}

bool all_within(const Shape& indices, int64_t n) {
  return std::all_of(indices.begin(), indices.end(), [&](int64_t i) { return i >= 0 && i < n; });
}

// Where each index points in a dense array of `shape`, or -1 if it is out of range.
Shape element_positions(const Shape& indices, const Shape& index_shape, const Shape& shape,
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

// Copies runs out of `source`. A negative start gives garbage.
void take_runs(const Tensor& source, const Shape& starts, int64_t run, const Tensor& out) {
  expect(all_within(starts, count(source.shape)), kBadIndex);
  const size_t size = item_size(source.dtype), length = run * size;
  const Bytes values = load(source, source.dtype);
  Bytes result(starts.size() * length, kGarbage);
  for (size_t i = 0; i < starts.size(); ++i) {
    if (starts[i] >= 0) std::memcpy(&result[i * length], &values[starts[i] * size], length);
  }
  store(out, std::move(result), out.dtype);
}

void check_fits_off_dim(const Tensor& index, const Tensor& other, int64_t dim) {
  for (int64_t axis = 0; axis < index.rank(); ++axis) {
    check(axis == dim || index.shape[axis] <= other.shape[axis], "index is too large on an axis");
  }
}

void expect_separate(const Tensor& source, const Tensor& target) {
  expect(!extent(source).overlaps(extent(target)), "the source overlaps what is updated in place");
}

Plan embedding(Tensor weight, Tensor indices, Tensor out) {
  check_dtype(weight, kOrdinary | kComplexes);
  check_dtype(indices, kIndices);
  check(out.dtype == weight.dtype, "out and weight differ in dtype");
  for (const Tensor* tensor : {&weight, &indices, &out}) check_rank(*tensor);
  check(out.rank() > 0 && Shape(out.shape.begin(), out.shape.end() - 1) == indices.shape,
        "out does not have the shape of indices and one more axis");
  if (is_empty(weight) || is_empty(indices)) return {};
  require(weight.rank() == 2 && weight.shape[1] == out.shape.back(), kNnInnerNullptr,
          "the result does not have the shape of out");

  const auto run = [=] {
    const int64_t rows = weight.shape[0], width = weight.shape[1];
    Shape starts = load_indices(indices);
    insist(*std::min_element(starts.begin(), starts.end()) >= 0, kRtVectorCoreFault, kBadIndex);
    for (int64_t& start : starts) start = start < rows ? start * width : -1;
    take_runs(weight, starts, width, out);
  };
  return {{weight, indices}, {out}, run};
}

Plan gather(Tensor self, int64_t dim, Tensor index, Tensor out) {
  check_dtype(self, kOrdinary | kWideUnsigned);
  check(out.dtype == self.dtype, "out and self differ in dtype");
  for (Tensor* tensor : {&self, &index, &out}) check_rank(*tensor = at_least_1d(*tensor));
  check(index.rank() == self.rank(), "index and self differ in rank");
  check(out.shape == index.shape, "out and index differ in shape");
  dim = check_dim(dim, self);
  if (is_empty(index)) return {};
  check_dtype(index, kIndices);
  check_fits_off_dim(index, self, dim);
  check(self.shape[dim] > 0, "self is empty along dim");

  const bool fast_kernel = chip() == Chip::kA2 && among(self.dtype, kFloats | dtypes({kInt32}));
  const auto run = [=] {
    Shape indices = load_indices(index, fast_kernel);
    wrap_negatives(indices, self.shape[dim]);
    take_runs(self, element_positions(indices, index.shape, self.shape, dim), 1, out);
  };
  return {{self, index}, {out}, run};
}

Plan scatter_add(Tensor self, int64_t dim, Tensor index, Tensor src, Tensor out) {
  check_dtype(self, kOrdinary | kComplexes);
  check_dtype(index, kIndices);
  check(src.dtype == self.dtype && out.dtype == self.dtype, "self, src and out differ in dtype");
  if (is_empty(index)) {
    require(out.shape == self.shape, kNnInnerNullptr, "self cannot be copied to out");
    if (is_empty(self)) return {};
    return {{self}, {out}, [=] { copy_view(self, out); }};
  }
  check(out.shape == self.shape, "out and self differ in shape");
  const auto same_rank = [&] { return index.rank() == self.rank() && src.rank() == self.rank(); };
  check(chip() == Chip::k950 || same_rank(), "self, index and src differ in rank");
  for (Tensor* tensor : {&self, &index, &src, &out}) check_rank(*tensor = at_least_1d(*tensor));
  check(same_rank(), "self, index and src differ in rank");
  dim = check_dim(dim, self);
  check_fits_off_dim(index, src, -1);
  check_fits_off_dim(index, self, dim);
  expect(is_contiguous(src) && is_contiguous(out), "src and out must be contiguous");
  expect_separate(src, self);
  src.shape = index.shape;

  const bool main_kernel =
      chip() == Chip::kA2 && among(self.dtype, kFloats | dtypes({kInt32, kInt8, kUint8}));
  const int working = main_kernel && among(self.dtype, kHalves) ? kFloat32 : self.dtype;
  const bool backwards = chip() != Chip::kA2 && !state().deterministic;
  const auto run = [=] {
    Shape indices = load_indices(index, main_kernel);
    if (main_kernel) wrap_negatives(indices, self.shape[dim]);
    insist(all_within(indices, self.shape[dim]), kRtVectorCoreFault, kBadIndex);
    Bytes sums = load(self, working);
    accumulate(sums, load(src, working), working,
               element_positions(indices, index.shape, self.shape, dim), 1, backwards);
    store(self, sums, working);
    store(out, std::move(sums), working);
  };
  return {{self, index, src}, {self, out}, run};
}

Plan index_add(Tensor self, int64_t dim, Tensor index, Tensor source, Scalar alpha, Tensor out) {
  check_dtype(self, kOrdinary);
  check_dtype(index, kIndices);
  check(source.dtype == self.dtype && out.dtype == self.dtype,
        "self, source and out differ in dtype");
  check(out.shape == self.shape, "out and self differ in shape");
  check(index.rank() <= 1, "index has more than one dimension");
  for (Tensor* tensor : {&self, &source, &out}) check_rank(*tensor = at_least_1d(*tensor));
  dim = check_dim(dim, self);
  Shape expected = self.shape;
  expected[dim] = count(index.shape);
  check(source.shape == expected, "source does not match self and index");
  if (is_empty(source)) return {};
  expect_separate(source, self);

  const bool backwards = !state().deterministic;
  const auto run = [=] {
    const int64_t n = self.shape[dim], inner = count(self.shape, dim + 1);
    const Shape indices = load_indices(index);
    insist(all_within(indices, n), kRtVectorCoreFault, kBadIndex);
    Shape starts;
    for (int64_t block = 0; block < count(self.shape); block += n * inner) {
      for (const int64_t slice : indices) starts.push_back(block + slice * inner);
    }
    Bytes sums = load(self, self.dtype), terms = load(source, self.dtype);
    scale(terms, self.dtype, alpha);
    accumulate(sums, std::move(terms), self.dtype, starts, inner, backwards);
    store(self, sums, self.dtype);
    store(out, std::move(sums), self.dtype);
  };
  return {{self, index, source}, {self, out}, run};
}

void divide_by_frequency(Bytes& terms, const Shape& indices, int64_t rows, int64_t width) {
  Shape frequency(rows);
  for (const int64_t row : indices) ++frequency[row];
  float* term = as<float>(terms);
  for (const int64_t row : indices) {
    for (int64_t column = 0; column < width; ++column) *term++ /= frequency[row];
  }
}

Plan dense_backward(Tensor grad, Tensor indices, int64_t rows, int64_t padding, bool by_frequency,
                    Tensor out) {
  check_dtype(grad, kFloats);
  check_dtype(indices, kIndices);
  check(out.dtype == grad.dtype, "out and grad differ in dtype");
  check_rank(grad, 2);
  check_rank(indices, 1);
  const int64_t width = grad.shape.back(), lookups = count(indices.shape);
  check(count(Shape(grad.shape.begin(), grad.shape.end() - 1)) == lookups,
        "grad does not have one row for each index");
  check(out.shape == Shape{rows, width}, "out is not (numWeights, grad.shape[-1])");
  if (is_empty(out)) return {};

  const bool large = (lookups + rows) * width * item_size(grad.dtype) >= 100'000'000 &&
                     lookups >= 512 && !by_frequency;
  const int working = chip() == Chip::kA2 && !large ? kFloat32 : grad.dtype;
  const bool backwards = chip() != Chip::k950 && !state().deterministic;
  const auto run = [=] {
    Shape starts = load_indices(indices);
    insist(all_within(starts, rows), kRtVectorCoreFault, kBadIndex);
    Bytes terms = load(grad, kFloat32), sums(rows * width * item_size(working));
    if (by_frequency) divide_by_frequency(terms, starts, rows, width);
    for (int64_t& start : starts) start = start == padding ? -1 : start * width;
    accumulate(sums, cast(std::move(terms), kFloat32, working), working, starts, width, backwards);
    store(out, std::move(sums), working);
  };
  return {{grad, indices}, {out}, run, /*needs_workspace=*/lookups > 0};
}

}  // namespace

extern "C" {

int cannsim_aclnnEmbeddingGetWorkspaceSize(Handle weight, Handle indices, Handle out,
                                           uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return embedding(find_tensor(weight), find_tensor(indices), find_tensor(out));
  });
}

int cannsim_aclnnGatherGetWorkspaceSize(Handle self, int64_t dim, Handle index, Handle out,
                                        uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return gather(find_tensor(self), dim, find_tensor(index), find_tensor(out));
  });
}

int cannsim_aclnnScatterAddGetWorkspaceSize(Handle self, int64_t dim, Handle index, Handle src,
                                            Handle out, uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return scatter_add(find_tensor(self), dim, find_tensor(index), find_tensor(src),
                       find_tensor(out));
  });
}

int cannsim_aclnnIndexAddGetWorkspaceSize(Handle self, int64_t dim, Handle index, Handle source,
                                          Handle alpha, Handle out, uint64_t* size,
                                          Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return index_add(find_tensor(self), dim, find_tensor(index), find_tensor(source),
                     find_scalar(alpha), find_tensor(out));
  });
}

int cannsim_aclnnEmbeddingDenseBackwardGetWorkspaceSize(Handle grad, Handle indices, uint64_t rows,
                                                        uint64_t padding, bool by_frequency,
                                                        Handle out, uint64_t* size,
                                                        Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return dense_backward(find_tensor(grad), find_tensor(indices), rows, padding, by_frequency,
                          find_tensor(out));
  });
}

}  // extern "C"

CANNSIM_PHASE2(aclnnEmbedding)
CANNSIM_PHASE2(aclnnGather)
CANNSIM_PHASE2(aclnnScatterAdd)
CANNSIM_PHASE2(aclnnIndexAdd)
CANNSIM_PHASE2(aclnnEmbeddingDenseBackward)

}  // namespace cannsim
