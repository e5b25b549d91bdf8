// The ops that only move data: split, concatenate and zero.
#include <algorithm>

#include "two_phase.h"

namespace cannsim {
namespace {

// Returns dim, made non-negative. Unlike the other ops, these let bfloat16 pass on every chip.
int64_t check_split(const Tensor& self, int64_t dim, const std::vector<Tensor>& pieces) {
  const Dtypes allowed = kOrdinary | kComplexes | (chip() == Chip::k950 ? kWideUnsigned : 0);
  check(among(self.dtype, allowed), "a dtype is not supported");
  for (const Tensor& piece : pieces) {
    check(among(piece.dtype, allowed), "a dtype is not supported");
    check(piece.dtype == pieces[0].dtype, "the outputs differ in dtype");
    check_rank(piece);
  }
  check_rank(self, 1);
  return check_dim(dim, self);
}

Plan split_into(const Tensor& self, int64_t dim, const Shape& sizes, std::vector<Tensor> pieces,
                int wrong_shape_status) {
  pieces.resize(sizes.size());
  std::vector<Tensor> slices;
  int64_t start = 0;
  for (size_t i = 0; i < sizes.size(); start += sizes[i++]) {
    slices.push_back(narrow(self, dim, start, sizes[i]));
    require(pieces[i].shape == slices[i].shape, wrong_shape_status, "a piece has the wrong shape");
  }
  const auto run = [=] {
    for (size_t i = 0; i < slices.size(); ++i) copy_view(slices[i], pieces[i]);
  };
  Plan plan{{self}, pieces, run};
  plan.has_kernel = self.dtype != kBfloat16 || has_bfloat16();
  return plan;
}

Plan split_tensor(Tensor self, uint64_t sections, int64_t dim, std::vector<Tensor> pieces) {
  dim = check_split(self, dim, pieces);
  const uint64_t n = self.shape[dim];
  check((n == 0) == (sections == 0), "splitSections must be 0 exactly when the axis is empty");
  if (is_empty(self)) return {};
  insist(sections <= INT64_MAX - n, kNnInvalid, "splitSections overflows when added to the axis");
  Shape sizes;
  for (uint64_t start = 0; start < n; start += sections) {
    sizes.push_back(std::min(sections, n - start));
  }
  if (sections == n) insist(!pieces.empty(), kNnInnerNullptr, "the list is empty");
  check(pieces.size() >= sizes.size(), "the list is too short");

  const bool on_ai_core = among(self.dtype, kFloats | dtypes({kInt64, kInt8, kUint8}));
  const size_t batch = chip() != Chip::k950 && on_ai_core ? 32 : 512;
  const bool shapes_unchecked = sections == n || sizes.size() > batch;
  return split_into(self, dim, sizes, pieces, shapes_unchecked ? kNnInnerNullptr : kNnInvalid);
}

Plan split_with_size(Tensor self, Shape sizes, int64_t dim, std::vector<Tensor> pieces) {
  dim = check_split(self, dim, pieces);
  check(chip() == Chip::k950 || pieces.size() <= 32 ||
            !among(self.dtype, kComplexes | dtypes({kFloat64})),
        "the dtype is not supported with more than 32 outputs");
  check(sizes.size() == pieces.size(), "splitSize and the list differ in length");
  int64_t left = self.shape[dim];
  for (const int64_t size : sizes) {
    check(size >= 0 && size <= left, "the sizes do not sum to the axis");
    left -= size;
  }
  check(left == 0, "the sizes do not sum to the axis");
  if (is_empty(self)) return {};
  return split_into(self, dim, sizes, pieces, kNnInvalid);
}

Plan cat(std::vector<Tensor> inputs, int64_t dim, Tensor out) {
  check(!inputs.empty(), "the list is empty");
  const Dtypes allowed = kOrdinary | dtypes({kComplex64});
  check_dtype(out, allowed);
  for (const Tensor& input : inputs) {
    check_dtype(input, allowed);
    check_rank(input, 1);
  }
  std::erase_if(inputs, is_empty);
  if (inputs.empty()) return {};
  check(out.rank() == inputs[0].rank(), "out and the inputs differ in rank");
  dim = check_dim(dim, out);

  std::vector<Tensor> slices;
  int64_t start = 0;
  for (const Tensor& input : inputs) {
    check(input.rank() == out.rank(), "the inputs differ in rank");
    slices.push_back(narrow(out, dim, start, input.shape[dim]));
    check(slices.back().shape == input.shape, "shapes differ on an axis other than dim");
    start += input.shape[dim];
  }
  check(start == out.shape[dim], "out has the wrong length along dim");
  const auto run = [=] {
    for (size_t i = 0; i < slices.size(); ++i) copy_view(inputs[i], slices[i]);
  };
  return {inputs, {out}, run};
}

Plan zero(Tensor self) {
  check_dtype(self, kOrdinary | kComplexes | dtypes({kUint16}));
  check_rank(self);
  if (is_empty(self)) return {};
  const auto run = [=] {
    store(self, Bytes(count(self.shape) * item_size(self.dtype)), self.dtype);
  };
  return {{}, {self}, run, /*needs_workspace=*/!is_contiguous(self)};
}

}  // namespace

extern "C" {

int cannsim_aclnnSplitTensorGetWorkspaceSize(Handle self, uint64_t sections, int64_t dim,
                                             Handle out, uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return split_tensor(find_tensor(self), sections, dim, find_tensor_list(out));
  });
}

int cannsim_aclnnSplitWithSizeGetWorkspaceSize(Handle self, Handle sizes, int64_t dim, Handle out,
                                               uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return split_with_size(find_tensor(self), find_int_array(sizes), dim, find_tensor_list(out));
  });
}

int cannsim_aclnnCatGetWorkspaceSize(Handle inputs, int64_t dim, Handle out, uint64_t* size,
                                     Handle* executor) {
  return phase1(__func__, size, executor,
                [&] { return cat(find_tensor_list(inputs), dim, find_tensor(out)); });
}

int cannsim_aclnnInplaceZeroGetWorkspaceSize(Handle self, uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] { return zero(find_tensor(self)); });
}

}  // extern "C"

CANNSIM_PHASE2(aclnnSplitTensor)
CANNSIM_PHASE2(aclnnSplitWithSize)
CANNSIM_PHASE2(aclnnCat)
CANNSIM_PHASE2(aclnnInplaceZero)

}  // namespace cannsim
