// Lerp with a scalar or a tensor weight, in place or not.
#include <algorithm>

#include "two_phase.h"

namespace cannsim {
namespace {

Shape broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) a.swap(b);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (size_t axis = 0; axis < a.size(); ++axis) {
    check(a[axis] == b[axis] || a[axis] == 1 || b[axis] == 1, "the shapes do not broadcast");
    if (a[axis] == 1) a[axis] = b[axis];
  }
  return a;
}

// `weights` holds one float32, or one for each element of `out`.
void interpolate(const Tensor& self, const Tensor& end, Bytes weights, const Tensor& out) {
  Bytes values = load(expand(self, out.shape), kFloat32);
  Bytes ends = load(expand(end, out.shape), kFloat32);
  const size_t step = weights.size() == values.size();
  for (size_t i = 0; i < values.size() / sizeof(float); ++i) {
    float& value = as<float>(values)[i];
    const float last = as<float>(ends)[i], w = as<float>(weights)[i * step], d = last - value;
    value = w < 0.5f ? value + w * d : last - (1 - w) * d;  // w, not |w|
  }
  store(out, cast(std::move(values), kFloat32, self.dtype), self.dtype);
}

Plan lerp_scalar(Tensor self, Tensor end, Scalar weight, Tensor out) {
  check_dtype(self, kFloats);
  check_dtype(out, kFloats | dtypes({kFloat64}));
  check(end.dtype == self.dtype, "self and end differ in dtype");
  check(!among(weight.dtype, kComplexes), "weight is complex");
  check(out.shape == broadcast(self.shape, end.shape), "out does not have the broadcast shape");
  if (is_empty(self)) return {};
  require(!is_empty(end), kNnInnerNullptr, "end is empty and self is not");
  bool contiguous = true;
  for (const Tensor* tensor : {&self, &end, &out}) {
    if (is_contiguous(*tensor)) continue;
    check_rank(*tensor);
    contiguous = false;
  }
  expect(out.rank() <= kMaxRank, "a tensor has more than 8 dimensions");

  const int rounded = chip() == Chip::k950 ? kFloat32 : self.dtype;
  const Bytes w = cast(cast(weight.value, weight.dtype, rounded), rounded, kFloat32);
  return {{self, end}, {out}, [=] { interpolate(self, end, w, out); }, !contiguous};
}

Plan lerp_tensor(Tensor self, Tensor end, Tensor weight, Tensor out) {
  check_dtype(self, kFloats);
  for (const Tensor* tensor : {&self, &end, &weight, &out}) {
    check(tensor->dtype == self.dtype, "self, end, weight and out differ in dtype");
    check_rank(*tensor);
  }
  check(out.shape == broadcast(broadcast(self.shape, end.shape), weight.shape),
        "out does not have the broadcast shape");
  if (is_empty(out)) return {};
  const auto run = [=] { interpolate(self, end, load(expand(weight, out.shape), kFloat32), out); };
  return {{self, end, weight}, {out}, run};
}

}  // namespace

extern "C" {

int cannsim_aclnnLerpsGetWorkspaceSize(Handle self, Handle end, Handle weight, Handle out,
                                       uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return lerp_scalar(find_tensor(self), find_tensor(end), find_scalar(weight), find_tensor(out));
  });
}

int cannsim_aclnnInplaceLerpsGetWorkspaceSize(Handle self, Handle end, Handle weight,
                                              uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return lerp_scalar(find_tensor(self), find_tensor(end), find_scalar(weight), find_tensor(self));
  });
}

int cannsim_aclnnLerpGetWorkspaceSize(Handle self, Handle end, Handle weight, Handle out,
                                      uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return lerp_tensor(find_tensor(self), find_tensor(end), find_tensor(weight), find_tensor(out));
  });
}

int cannsim_aclnnInplaceLerpGetWorkspaceSize(Handle self, Handle end, Handle weight, uint64_t* size,
                                             Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    return lerp_tensor(find_tensor(self), find_tensor(end), find_tensor(weight), find_tensor(self));
  });
}

}  // extern "C"

CANNSIM_PHASE2(aclnnLerps)
CANNSIM_PHASE2(aclnnInplaceLerps)
CANNSIM_PHASE2(aclnnLerp)
CANNSIM_PHASE2(aclnnInplaceLerp)

}  // namespace cannsim
