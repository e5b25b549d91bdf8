#include "args/features.h"

#include <algorithm>

namespace jax_aclnn {
namespace {

constexpr size_t kNumbersOfSlot = 6;
constexpr int64_t kUnpooled = 3, kWrap = 3, kRagged = 1, kWeighted = 2;

std::span<const int64_t> NumbersOf(const Call& call, std::string_view attribute, size_t count) {
  const auto numbers = call.Integers(attribute);
  const auto in_range = [](int64_t number) { return 0 <= number && number <= int64_t{1} << 48; };
  Require(numbers.size() == count && std::ranges::all_of(numbers, in_range),
          "numbers in range for each feature or table");
  return numbers;
}

FeatureArg FeatureOf(const int64_t* slot, const Buffer& ids, std::optional<Buffer> offsets,
                     std::optional<Buffer> weights) {
  const int64_t rows = slot[2], pooling = slot[3], out_of_range = slot[4];
  RequireIdDtype(ids);
  Require(ids.rank > 0, "ids with an axis");
  Require(rows > 0 && pooling <= kUnpooled && out_of_range <= kWrap, "rows, and known modes");
  Require(!weights || SameShape(*weights, ids), "a weight for each id");
  if (offsets) {
    RequireIdDtype(*offsets);
    Require(offsets->rank == ids.rank && SameAxes(*offsets, 0, ids, 0, ids.rank - 1) &&
                offsets->dims[ids.rank - 1] > 0,
            "offsets for each list");
  }
  const int64_t length = offsets ? ids.dims[ids.rank - 1] : ids.size();
  return {.array = slot[0],
          .first_row = slot[1],
          .rows = rows,
          .pooling = pooling == kUnpooled ? std::nullopt : std::optional(Pooling(pooling)),
          .out_of_range = out_of_range == kWrap ? OutOfRange::kIgnore : OutOfRange(out_of_range),
          .wraps = out_of_range == kWrap,
          .ids = ids,
          .offsets = offsets,
          .weights = weights,
          .lists = offsets ? ids.Count(0, ids.rank - 1) : 1,
          .length = length,
          .bags = pooling == kUnpooled ? length
                  : offsets            ? offsets->dims[ids.rank - 1] - 1
                                       : ids.dims[0]};
}

}  // namespace

std::vector<FeatureArg> FeaturesOf(const Call& call) {
  const auto ids = call.Operands("ids"), offsets = call.Operands("offsets"),
             weights = call.Operands("weights");
  const auto slots = NumbersOf(call, "slots", kNumbersOfSlot * ids.size());
  const auto next_if = [](bool wanted, const std::vector<Buffer>& buffers, size_t& used) {
    Require(!wanted || used < buffers.size(), "the offsets and the weights that the slots name");
    return wanted ? std::optional(buffers[used++]) : std::nullopt;
  };
  std::vector<FeatureArg> features;
  for (size_t i = 0, ragged = 0, weighted = 0; i < ids.size(); ++i) {
    const int64_t* const slot = &slots[i * kNumbersOfSlot];
    features.push_back(FeatureOf(slot, ids[i], next_if(slot[5] >= kRagged, offsets, ragged),
                                 next_if(slot[5] == kWeighted, weights, weighted)));
  }
  return features;
}

PoolFeaturesArgs::PoolFeaturesArgs(const Call& call)
    : features(FeaturesOf(call)),
      shard(call.OptionalOperand("shard")),
      results(call.Results("pooled")) {
  const auto tables = call.Operands("tables");
  const auto bits = NumbersOf(call, "bits", tables.size());
  Require(!shard || (shard->dtype == Dtype::kInt32 && shard->size() == 1), "an int32 shard");
  for (size_t i = 0; i < tables.size(); ++i) {
    const Buffer& table = tables[i];
    const int own = bits[i];
    Require(table.rank == 2 && (own == 0 ? IsFloat(table.dtype)
                                         : (own == 4 || own == 8) && table.dtype == Dtype::kUint8 &&
                                               table.dims[1] > own),
            "matrices of floats, or of quantized rows");
    sources.push_back({table, own, own ? Dtype::kFloat32 : table.dtype,
                       own ? (table.dims[1] - own) * 8 / own : table.dims[1]});
  }
  const bool joined = call.Integer("joined");
  Require(results.size() == (joined ? 1 : features.size()),
          "a result for each feature, or one for all");
  int64_t column = 0;
  for (const FeatureArg& feature : features) {
    Require(feature.array < std::ssize(sources), "an array for each feature");
    const Source& source = sources[feature.array];
    const Buffer& result = results[joined ? 0 : destinations.size()];
    Require(shard || feature.first_row + feature.rows <= source.table.dims[0],
            "tables within their arrays");
    Require(!feature.weights || feature.weights->dtype == Widened(source.dtype), "widened weights");
    Require(result.dtype == source.dtype || result.dtype == Widened(source.dtype),
            "results of the tables' dtypes");
    const int64_t columns = result.rank > 0 ? result.dims[result.rank - 1] : -1,
                  first = joined ? column : 0;
    Require(
        first + source.width <= columns && result.Count(0, result.rank - 1) == feature.total_bags(),
        "a pooled row for each bag");
    column = first + source.width;
    Require(column == columns || (joined && &feature != &features.back()), "no column to spare");
    destinations.push_back({result.data + (result.size() ? first * result.element_bytes() : 0),
                            result.dtype, columns * result.element_bytes()});
  }
}

FeatureTermsArgs::FeatureTermsArgs(const Call& call)
    : features(FeaturesOf(call)),
      bound(call.Integer("bound")),
      ids(call.Result("ids")),
      sources(call.Result("sources")),
      scales(call.OptionalResult("scales")) {
  const auto numbers = NumbersOf(call, "sources", 2 * features.size());
  int64_t count = 0;
  for (size_t i = 0; i < features.size(); ++i) {
    first_sources.push_back(numbers[2 * i]);
    source_steps.push_back(numbers[2 * i + 1]);
    const FeatureArg& feature = features[i];
    count += feature.ids.size();
    Require(feature.first_row + feature.rows <= bound, "tables within their array");
    Require(!feature.weights || (scales && feature.weights->dtype == scales->dtype),
            "scales of the weights' dtype");
    Require(scales || feature.pooling.value_or(Pooling::kSum) == Pooling::kSum,
            "scales for a divisor");
  }
  RequireIdDtype(ids);
  Require(ids.size() == count && SameType(ids, sources), "an id and a source for each id");
  Require(!scales || (SameShape(*scales, ids) && IsFloat(scales->dtype) && !IsHalf(scales->dtype)),
          "a widened scale for each id");
}

}  // namespace jax_aclnn
