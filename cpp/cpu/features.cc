// A TableSet's features, read from the user's own arrays: their pooled rows, and their gradient's
// terms.
#include "args/features.h"

#include <atomic>
#include <utility>

#include "cpu/bag_sums.h"
#include "cpu/handlers.h"
#include "host/memory.h"
#include "host/offsets.h"

namespace jax_aclnn::cpu {
namespace {

constexpr int64_t kMostBlockBags = 512;

// Some bags of one list of one feature. Each is a task, so even one feature divides among threads.
struct Block {
  int64_t feature, list, first_bag, bags;
};

// The features, with the contents of their ids and offsets.
class HostFeatures {
 public:
  // Throws for the first bad offset.
  HostFeatures(const HostCall& call, const std::vector<FeatureArg>& features)
      : call_(call), features_(features) {
    int64_t offsets = 0;
    for (const FeatureArg& feature : features) {
      const int64_t step =
          std::clamp<int64_t>(kListedRows * feature.bags / (feature.length + 1), 1, kMostBlockBags);
      for (int64_t list = 0; list < feature.lists; ++list) {
        for (int64_t bag = 0; bag < feature.bags; bag += step) {
          blocks_.push_back(
              {&feature - features.data(), list, bag, std::min(step, feature.bags - bag)});
        }
      }
      work_ += feature.ids.size() + feature.total_bags();
      offsets += feature.offsets ? feature.offsets->size() : 0;
    }
    std::vector<int64_t> first_bad(features.size());
    ParallelForEach(FewerWorkers(call.workers(), offsets / GrainFor(sizeof(int64_t))),
                    features.size(), [&](int64_t i) {
                      const auto& own = features[i].offsets;
                      if (own)
                        first_bad[i] = FirstBadOffset(*own, 0, own->size(), features[i].length);
                    });
    for (size_t i = 0; i < features.size(); ++i) {
      if (const auto& own = features[i].offsets; own && first_bad[i] < own->size()) {
        ThrowBadOffset(IdsOf(*own)[first_bad[i]], Place(i, *own, first_bad[i]), features[i].length);
      }
    }
  }

  // Calls body(block, its input, its bags) for each block, and looks for a bad id where it returns
  // false. Each thread has its own copy of `body`. An id or a bag costs about `item_bytes`.
  template <typename Body>
  void ForBlocks(int64_t item_bytes, const Body& body) const {
    std::atomic<bool> all_valid = true;
    const int64_t count = blocks_.size();
    ParallelFor(call_.workers(), count, GrainFor(work_ * item_bytes / (count + 1)),
                [&](int64_t i, int64_t end) {
                  Body own = body;
                  BagRun::Bag bags[kMostBlockBags];
                  for (; i < end; ++i) {
                    const Block& block = blocks_[i];
                    const FeatureArg& feature = features_[block.feature];
                    Describe(block, bags);
                    if (!own(block, InputOf(feature), std::span(bags, block.bags)) &&
                        FirstBadIn(feature, bags[0].begin, bags[block.bags - 1].end) >= 0)
                      all_valid = false;
                  }
                });
    if (!all_valid) CheckIds();
  }

  // Throws for the first bad id.
  void CheckIds() const {
    for (const FeatureArg& feature : features_) {
      for (int64_t list = 0; list < feature.lists; ++list) {
        const int64_t begin = list * feature.length;
        if (const int64_t k = FirstBadIn(feature, begin, begin + UsedLength(feature, list));
            k >= 0) {
          ThrowOutOfRange(feature.ids, k, Place(&feature - features_.data(), feature.ids, k),
                          feature.rows);
        }
      }
    }
  }

 private:
  static BagInput InputOf(const FeatureArg& feature) {
    return {
        .ids = IdsOf(feature.ids),
        .bound = feature.rows,
        .wraps = feature.wraps,
        .is_unsigned = feature.ids.dtype == Dtype::kUint32 || feature.ids.dtype == Dtype::kUint64,
        .weights = feature.weights ? feature.weights->data : nullptr,
        .pooling = feature.pooling.value_or(Pooling::kSum)};
  }

  static int64_t OffsetsPerList(const FeatureArg& feature) {
    return feature.offsets->dims[feature.offsets->rank - 1];
  }

  // How many of a list's ids come before its padding.
  static int64_t UsedLength(const FeatureArg& feature, int64_t list) {
    return feature.offsets ? IdsOf(*feature.offsets)[(list + 1) * OffsetsPerList(feature) - 1]
                           : feature.length;
  }

  void Describe(const Block& block, BagRun::Bag* bags) const {
    const FeatureArg& feature = features_[block.feature];
    const int64_t base = block.list * feature.length, first = block.first_bag;
    const auto fill = [&](const auto& start) {
      for (int64_t i = 0, count = block.bags, end = base + start(first); i < count; ++i) {
        const int64_t begin = std::exchange(end, base + start(first + i + 1));
        bags[i] = {base, begin, end};
      }
    };
    if (feature.offsets && feature.pooling) {
      const Ids offsets = IdsOf(*feature.offsets) + block.list * OffsetsPerList(feature);
      return fill([=](int64_t bag) { return offsets[bag]; });
    }
    const int64_t size = feature.length / feature.bags, used = UsedLength(feature, block.list);
    fill([=](int64_t bag) { return std::min(bag * size, used); });
  }

  std::string Place(int64_t feature, const Buffer& buffer, int64_t position) const {
    return DescribePosition(buffer, position, 0) + OfFeature(call_.Text("features"), feature);
  }

  // The position of the first id in [begin, end) that is an error, or -1.
  static int64_t FirstBadIn(const FeatureArg& feature, int64_t begin, int64_t end) {
    const int64_t at = FirstBadId(IdsOf(feature.ids), feature.ids.dtype, begin, end, feature.rows,
                                  feature.out_of_range);
    return at < end ? at : -1;
  }

  const HostCall& call_;
  const std::vector<FeatureArg>& features_;
  std::vector<Block> blocks_;
  int64_t work_ = 0;
};

class BlockPooler {
 public:
  explicit BlockPooler(const PoolFeaturesArgs& op) : op_(op) {}

  bool operator()(const Block& block, BagInput input, std::span<const BagRun::Bag> bags) {
    const FeatureArg& feature = op_.features[block.feature];
    const auto& source = op_.sources[feature.array];
    const auto& to = op_.destinations[block.feature];
    const int64_t row_bytes = source.table.dims[1] * source.table.element_bytes();
    char* const pooled = to.data + (block.list * feature.bags + block.first_bag) * to.stride_bytes;
    int64_t first_row = feature.first_row;
    if (op_.shard) {
      input.held = source.table.dims[0];
      input.first_held = IdsOf(*op_.shard)[0] * input.held - std::exchange(first_row, 0);
    }
    // A half row is rounded before it joins wider ones, as it would be if it were looked up alone.
    const bool is_wider = to.dtype != source.dtype, widens = is_wider && !op_.shard;
    const Scratch<> halves(widens ? block.bags * row_bytes : 0);
    const RunSums job = {.dtype = source.dtype,
                         .bits = source.bits,
                         .table = source.table.data + first_row * row_bytes,
                         .row_bytes = row_bytes,
                         .is_cached = feature.rows * row_bytes <= kCachedTableBytes,
                         .pooled = widens ? halves.get() : pooled,
                         .pooled_stride_bytes = widens ? row_bytes : to.stride_bytes,
                         .widens = is_wider && !widens};
    const bool all_valid = source.dtype == Dtype::kFloat64 ? doubles_.Sum(input, bags, job)
                                                           : floats_.Sum(input, bags, job);
    for (int64_t i = 0; widens && i < block.bags; ++i) {
      ActiveKernels().widen(source.dtype, reinterpret_cast<float*>(pooled + i * to.stride_bytes),
                            &halves[i * row_bytes], source.width);
    }
    return all_valid;
  }

 private:
  const PoolFeaturesArgs& op_;
  BagSums<float> floats_;
  BagSums<double> doubles_;
};

template <typename Id, typename Real>
void WriteTerms(const HostFeatures& features, const FeatureTermsArgs& op) {
  std::vector<int64_t> firsts = {0};  // Where each feature starts among all the ids.
  for (const FeatureArg& feature : op.features)
    firsts.push_back(firsts.back() + feature.ids.size());
  const auto write = [&, sums = BagSums<Real>()](const Block& block, const BagInput& input,
                                                 std::span<const BagRun::Bag> bags) mutable {
    const FeatureArg& feature = op.features[block.feature];
    Id* const ids = reinterpret_cast<Id*>(op.ids.data) + firsts[block.feature];
    Id* const sources = reinterpret_cast<Id*>(op.sources.data) + firsts[block.feature];
    Real* const scales =
        op.scales ? reinterpret_cast<Real*>(op.scales->data) + firsts[block.feature] : nullptr;
    const int64_t step = op.source_steps[block.feature], first_row = feature.first_row;
    Id source =
        op.first_sources[block.feature] + (block.list * feature.bags + block.first_bag) * step;
    const auto skip = [&](int64_t k) {
      ids[k] = op.bound;
      sources[k] = 0;
      if (scales) scales[k] = 0;
    };
    const int64_t begin = bags.front().begin, end = bags.back().end;
    const bool all_count = AllInRange(input.ids + begin, end - begin, input.bound);
    const bool all_valid = (all_count && !scales) || sums.List(input, bags);
    const RunLists<Real>& lists = sums.lists;
    if (all_count) {
      input.ids.Visit([&](const auto* own) {
        for (int64_t k = begin; k < end; ++k) ids[k] = first_row + own[k];
      });
    }
    for (int64_t b = 0, listed = 0; b < std::ssize(bags); ++b, source += step) {
      const auto [_, first, last] = bags[b];
      for (int64_t k = first; k < last; ++k) sources[k] = source;
      if (all_count && !scales) continue;
      const Real share = input.pooling == Pooling::kSum ? 1 : 1 / lists.divisors[b];
      for (int64_t k = first; k < last; ++k) {
        if (!all_valid && !InRange(RowOf(input, input.ids[k]), input.bound)) {
          skip(k);
          continue;
        }
        ids[k] = first_row + lists.rows[listed];
        if (scales) scales[k] = input.weights ? share * lists.weights[listed] : share;
        ++listed;
      }
    }
    if (block.first_bag + block.bags == feature.bags) {
      for (int64_t k = end; k < (block.list + 1) * feature.length; ++k) skip(k);
    }
    return all_valid;
  };
  features.ForBlocks(4 * sizeof(int64_t), write);
  for (size_t i = 0; i < op.features.size();
       ++i) {  // An empty batch has no block, but may have padding.
    for (int64_t k = firsts[i]; op.features[i].bags == 0 && k < firsts[i + 1]; ++k) {
      reinterpret_cast<Id*>(op.ids.data)[k] = op.bound;
      reinterpret_cast<Id*>(op.sources.data)[k] = 0;
      if (op.scales) reinterpret_cast<Real*>(op.scales->data)[k] = 0;
    }
  }
}

}  // namespace

void PoolFeatures(const HostCall& call) {
  const PoolFeaturesArgs op(call);
  const HostFeatures features(call, op.features);
  int64_t row_bytes = kCacheLineBytes;
  for (const auto& source : op.sources)
    row_bytes = std::max(row_bytes, source.width * SizeOf(source.dtype));
  for (const Buffer& result : op.results) PrepareResult(result);
  features.ForBlocks(row_bytes, BlockPooler(op));
}

void CheckFeatures(const HostCall& call) {
  const std::vector<FeatureArg> features = FeaturesOf(call);
  HostFeatures(call, features).CheckIds();
  After(call);
}

void FeatureTerms(const HostCall& call) {
  const FeatureTermsArgs op(call);
  const HostFeatures features(call, op.features);
  WithReal(op.scales ? op.scales->dtype : Dtype::kFloat32, [&](auto zero) {
    using Real = decltype(zero);
    op.ids.element_bytes() == 8 ? WriteTerms<uint64_t, Real>(features, op)
                                : WriteTerms<uint32_t, Real>(features, op);
  });
}

}  // namespace jax_aclnn::cpu
