// The ops that write or add at indices.
#include "indices.h"

namespace cannsim {
namespace {

enum Reduce { kReplace, kAdd, kMultiply };

// Of the runs with the same start, the first wins.
void put_runs(Bytes& target, const Bytes& source, int dtype, const Shape& starts, int64_t run) {
  const size_t size = item_size(dtype), length = run * size;
  for (size_t i = starts.size(); i-- > 0;) {
    std::memcpy(&target[starts[i] * size], &source[i * length], length);
  }
}

Plan scatter(Tensor self, int64_t dim, Tensor index, Tensor src, int64_t reduce, Tensor out,
             bool may_wrap) {
  check(reduce >= kReplace && reduce <= kMultiply, "reduce is not 0, 1 or 2");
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
  const bool widens = main_kernel && reduce == kAdd && among(self.dtype, kHalves);
  const int working = widens ? kFloat32 : self.dtype;
  const bool unordered = reduce == kAdd && chip() != Chip::kA2 && determinism_level() == 0;
  const auto run = [=] {
    Shape indices = load_indices(index, main_kernel);
    if (main_kernel && may_wrap) wrap_negatives(indices, self.shape[dim]);
    insist(all_within(indices, self.shape[dim]), kRtVectorCoreFault, kBadIndex);
    const Shape positions = element_positions(indices, index.shape, self.shape, dim);
    Bytes values = load(self, working), updates = load(src, working);
    if (reduce == kReplace) {
      put_runs(values, updates, working, positions, 1);
    } else if (reduce == kMultiply) {
      multiply(values, std::move(updates), working, positions);
    } else {
      accumulate(values, std::move(updates), working, positions, 1,
                 unordered ? Order::kScrambled : Order::kForwards);
    }
    store(self, values, working);
    store(out, std::move(values), working);
  };
  Plan plan{{self, index, src}, {self, out}, run};
  plan.unordered = unordered;
  // A2 reads all the ids of a line again for each tile of 1024 elements.
  if (chip() == Chip::kA2) plan.scans = count(index.shape) * ((self.shape[dim] + 1023) / 1024);
  return plan;
}

Plan index_copy(Tensor self, int64_t dim, Tensor index, Tensor source) {
  check_dtype(self, kOrdinary | kComplexes | dtypes({kUint16}));
  dim = check_slices(self, dim, index, source);
  if (is_empty(source)) return {};
  expect_separate(source, self);
  const auto run = [=] {
    const Shape starts = slice_starts(self.shape, dim, index);
    Bytes values = load(self, self.dtype);
    put_runs(values, load(source, self.dtype), self.dtype, starts, count(self.shape, dim + 1));
    store(self, std::move(values), self.dtype);
  };
  return {{self, index, source}, {self}, run};
}

Plan index_add(Tensor self, int64_t dim, Tensor index, Tensor source, Scalar alpha, Tensor out) {
  check_dtype(self, kOrdinary);
  check(out.dtype == self.dtype, "out and self differ in dtype");
  check(out.shape == self.shape, "out and self differ in shape");
  dim = check_slices(self, dim, index, source);
  if (is_empty(source)) return {};
  expect_separate(source, self);

  const bool unordered = determinism_level() != 1;
  const auto run = [=] {
    const Shape starts = slice_starts(self.shape, dim, index);
    Bytes sums = load(self, self.dtype), terms = load(source, self.dtype);
    scale(terms, self.dtype, alpha);
    accumulate(sums, std::move(terms), self.dtype, starts, count(self.shape, dim + 1),
               unordered ? Order::kScrambled : Order::kForwards);
    store(self, sums, self.dtype);
    store(out, std::move(sums), self.dtype);
  };
  Plan plan{{self, index, source}, {self, out}, run};
  plan.unordered = unordered;
  return plan;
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
  const bool unordered = chip() != Chip::k950 && determinism_level() == 0;
  const auto run = [=] {
    Shape starts = load_indices(indices);
    insist(all_within(starts, rows), kRtVectorCoreFault, kBadIndex);
    Bytes terms = load(grad, kFloat32), sums(rows * width * item_size(working));
    if (by_frequency) divide_by_frequency(terms, starts, rows, width);
    for (int64_t& start : starts) start = start == padding ? -1 : start * width;
    accumulate(sums, cast(std::move(terms), kFloat32, working), working, starts, width,
               unordered ? Order::kScrambled : Order::kBackwards);
    store(out, std::move(sums), working);
  };
  Plan plan{{grad, indices}, {out}, run, /*needs_workspace=*/lookups > 0};
  plan.fixed_workspace = (16 << 20) + count(out.shape) * item_size(out.dtype);
  plan.unordered = unordered && lookups > 0;
  return plan;
}

}  // namespace

extern "C" {

int cannsim_aclnnScatterAddGetWorkspaceSize(Handle self, int64_t dim, Handle index, Handle src,
                                            Handle out, uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return scatter(find_tensor(self), dim, find_tensor(index), find_tensor(src), kAdd,
                   find_tensor(out), /*may_wrap=*/true);
  });
}

int cannsim_aclnnScatterGetWorkspaceSize(Handle self, int64_t dim, Handle index, Handle src,
                                         int64_t reduce, Handle out, uint64_t* size,
                                         Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return scatter(find_tensor(self), dim, find_tensor(index), find_tensor(src), reduce,
                   find_tensor(out), /*may_wrap=*/false);
  });
}

int cannsim_aclnnInplaceIndexCopyGetWorkspaceSize(Handle self, int64_t dim, Handle index,
                                                  Handle source, uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return index_copy(find_tensor(self), dim, find_tensor(index), find_tensor(source));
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

CANNSIM_PHASE2(aclnnScatterAdd)
CANNSIM_PHASE2(aclnnScatter)
CANNSIM_PHASE2(aclnnInplaceIndexCopy)
CANNSIM_PHASE2(aclnnIndexAdd)
CANNSIM_PHASE2(aclnnEmbeddingDenseBackward)

}  // namespace cannsim
