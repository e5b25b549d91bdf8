// The ops that read at indices.
#include "indices.h"

namespace cannsim {
namespace {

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

Plan index_select(Tensor self, int64_t dim, Tensor index, Tensor out) {
  check_dtype(self, kOrdinary | kWideUnsigned | kComplexes);
  dim = check_slices(self, dim, index, out);
  if (is_empty(out)) return {};
  const auto run = [=] {
    take_runs(self, slice_starts(self.shape, dim, index), count(self.shape, dim + 1), out);
  };
  return {{self, index}, {out}, run};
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

int cannsim_aclnnIndexSelectGetWorkspaceSize(Handle self, int64_t dim, Handle index, Handle out,
                                             uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return index_select(find_tensor(self), dim, find_tensor(index), find_tensor(out));
  });
}

}  // extern "C"

CANNSIM_PHASE2(aclnnEmbedding)
CANNSIM_PHASE2(aclnnGather)
CANNSIM_PHASE2(aclnnIndexSelect)

}  // namespace cannsim
