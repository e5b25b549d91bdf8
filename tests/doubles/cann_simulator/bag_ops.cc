// EmbeddingBag.
#include <limits>

#include "indices.h"

namespace cannsim {
namespace {

constexpr int64_t kSum = 0, kMean = 1;  // any other mode is max

struct Bags {
  Tensor weight, indices, offsets, scales;
  bool has_scales, includes_last;
  int64_t mode, padding;
  Tensor output, offset2bag, sizes, argmax;

  int64_t number() const { return std::max<int64_t>(offsets.shape[0] - includes_last, 0); }
  int64_t width() const { return weight.shape[1]; }
  bool takes_max() const { return mode != kSum && mode != kMean; }
};

void check_inputs(const Bags& bags) {
  check_dtype(bags.weight, kFloats);
  check_dtype(bags.indices, kIndices);
  check_dtype(bags.offsets, kIndices);
  check(bags.weight.rank() == 2, "weight is not 2-D");
  check(bags.indices.rank() == 1 || (bags.indices.rank() == 2 && chip() == Chip::k950),
        "indices is not 1-D");
  check(bags.offsets.rank() == 1, "offsets is not 1-D");
  if (!bags.has_scales) return;
  check(bags.mode == kSum, "perSampleWeights goes with sum only");
  check(bags.scales.dtype == bags.weight.dtype, "perSampleWeights and weight differ in dtype");
  check(bags.scales.shape == Shape{count(bags.indices.shape)},
        "perSampleWeights does not have one entry for each index");
}

void check_outputs(const Bags& bags) {
  const int wider = bags.indices.dtype == kInt64 ? kInt64 : bags.offsets.dtype;
  check(bags.output.dtype == bags.weight.dtype, "output and weight differ in dtype");
  for (const Tensor* tensor : {&bags.offset2bag, &bags.sizes, &bags.argmax}) {
    check(tensor->dtype == wider, "an integer output does not have the wider index dtype");
  }
  const bool on_950 = chip() == Chip::k950;
  const Shape full{bags.number(), bags.width()}, each{bags.number()};
  check(bags.output.shape == full, "output has the wrong shape");
  check(bags.offset2bag.shape == Shape{count(bags.indices.shape)},
        "offset2bag has the wrong shape");
  check(bags.sizes.shape == (on_950 ? bags.offsets.shape : each), "bagSize has the wrong shape");
  const Shape unused = on_950 ? Shape{0} : each;
  check(bags.argmax.shape == (bags.takes_max() ? full : unused), "maxIndices has the wrong shape");
}

// Bag b spans [bounds[b], bounds[b + 1]).
Shape load_bounds(const Bags& bags, bool on_950) {
  const int64_t ids = count(bags.indices.shape);
  insist(on_950 || bags.number() <= 900'000, kRtVectorCoreFault, "the offsets overflow the chip");
  Shape bounds = load_indices(bags.offsets, !on_950);
  insist(std::is_sorted(bounds.begin(), bounds.end()) && all_within(bounds, ids + 1),
         kRtVectorCoreFault, "the offsets decrease or are out of range");
  if (!bags.includes_last) bounds.push_back(ids);
  if (!on_950) bounds.back() = ids;
  return bounds;
}

// The reductions take the bag's rows and give one row, all as float32. Sums round at each step.
Bytes sum_rows(Bytes rows, int64_t size, const Bags& bags) {
  const int dtype = bags.weight.dtype;
  Bytes sum(bags.width() * item_size(dtype));
  accumulate(sum, cast(std::move(rows), kFloat32, dtype), dtype, Shape(size), bags.width(),
             Order::kForwards);
  sum = cast(std::move(sum), dtype, kFloat32);
  for (int64_t j = 0; bags.mode == kMean && j < bags.width(); ++j) as<float>(sum)[j] /= size;
  return sum;
}

Bytes max_rows(Bytes rows, const Shape& ids, int64_t width, int64_t* argmax) {
  Bytes result(width * sizeof(float));
  for (int64_t j = 0; j < width; ++j) {
    float& best = as<float>(result)[j] = -std::numeric_limits<float>::infinity();
    argmax[j] = ids[0];
    for (size_t i = 0; i < ids.size(); ++i) {
      const float value = as<float>(rows)[i * width + j];
      if (!(value > best)) continue;  // which drops a NaN
      best = value;
      argmax[j] = ids[i];
    }
  }
  return result;
}

Bytes garbage_for(const Tensor& tensor, int dtype) {
  return Bytes(count(tensor.shape) * item_size(dtype), kGarbage);
}

void reduce_bags(const Bags& bags, bool on_950) {
  const int dtype = bags.weight.dtype;
  const int64_t width = bags.width();
  const Shape ids = load_indices(bags.indices, !on_950), bounds = load_bounds(bags, on_950);
  Bytes table = load(bags.weight, kFloat32);
  Bytes scales = bags.has_scales ? load(bags.scales, kFloat32) : Bytes();
  Bytes output = garbage_for(bags.output, dtype), owners = garbage_for(bags.offset2bag, kInt64);
  Bytes sizes = garbage_for(bags.sizes, kInt64), argmax = garbage_for(bags.argmax, kInt64);

  for (int64_t bag = 0; bag < bags.number(); ++bag) {
    Shape members;
    Bytes rows((bounds[bag + 1] - bounds[bag]) * width * sizeof(float));
    for (int64_t i = bounds[bag]; i < bounds[bag + 1]; ++i) {
      as<int64_t>(owners)[i] = bag;
      if (ids[i] == bags.padding) continue;
      insist(ids[i] >= 0 && ids[i] < bags.weight.shape[0], kRtVectorCoreFault, kBadIndex);
      const float by = bags.has_scales ? as<float>(scales)[i] : 1;
      float* const row = as<float>(rows) + members.size() * width;
      for (int64_t j = 0; j < width; ++j) row[j] = as<float>(table)[ids[i] * width + j] * by;
      members.push_back(ids[i]);
    }
    as<int64_t>(sizes)[bag] = members.size();
    if (members.empty()) continue;
    Bytes row = bags.takes_max()
                    ? max_rows(std::move(rows), members, width, as<int64_t>(argmax) + bag * width)
                    : sum_rows(std::move(rows), members.size(), bags);
    row = cast(std::move(row), kFloat32, dtype);
    std::memcpy(&output[bag * row.size()], row.data(), row.size());
  }
  store(bags.output, std::move(output), dtype);
  store(bags.offset2bag, std::move(owners), kInt64);
  store(bags.sizes, std::move(sizes), kInt64);
  store(bags.argmax, std::move(argmax), kInt64);
}

Plan embedding_bag(const Bags& bags) {
  check_inputs(bags);
  check_outputs(bags);
  if (is_empty(bags.weight) || is_empty(bags.indices) || is_empty(bags.offsets)) return {};
  const bool on_950 = chip() == Chip::k950;
  Plan plan{{bags.weight, bags.indices, bags.offsets},
            {bags.output, bags.offset2bag, bags.sizes, bags.argmax},
            [=] { reduce_bags(bags, on_950); }};
  if (bags.has_scales) plan.reads.push_back(bags.scales);
  return plan;
}

}  // namespace

extern "C" {

int cannsim_aclnnEmbeddingBagGetWorkspaceSize(Handle weight, Handle indices, Handle offsets,
                                              bool by_frequency, int64_t mode, bool sparse,
                                              Handle scales, bool includes_last, int64_t padding,
                                              Handle output, Handle offset2bag, Handle sizes,
                                              Handle argmax, uint64_t* size, Handle* executor) {
  return phase1(__func__, size, executor, [&] {
    check(!by_frequency && !sparse, "scaleGradByFreq and sparse must be false");
    return embedding_bag({find_tensor(weight), find_tensor(indices), find_tensor(offsets),
                          scales ? find_tensor(scales) : Tensor{}, scales != 0, includes_last, mode,
                          padding, find_tensor(output), find_tensor(offset2bag), find_tensor(sizes),
                          find_tensor(argmax)});
  });
}

}  // extern "C"

CANNSIM_PHASE2(aclnnEmbeddingBag)

}  // namespace cannsim
