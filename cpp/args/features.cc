#include "args/features.h"

#include <charconv>

namespace jax_aclnn {
namespace {

constexpr size_t kWordsOfSlot = 6;

int64_t NumberIn(std::string_view word) {
  int64_t number = -1;
  std::from_chars(word.data(), word.data() + word.size(), number);
  Require(0 <= number && number < int64_t{1} << 48, "a number in range");
  return number;
}

FeatureArg FeatureOf(const std::string_view* words, const Buffer& ids,
                     std::optional<Buffer> offsets, std::optional<Buffer> weights) {
  RequireIdDtype(ids);
  Require(ids.rank > 0, "ids with an axis");
  std::optional<OutOfRange> out_of_range;
  for (const auto& [name, value] : kOutOfRangeNames) {
    if (words[4] == name) out_of_range = value;
  }
  Require(out_of_range || words[4] == "wrap", "a known out_of_range");
  FeatureArg feature = {.array = NumberIn(words[0]),
                        .first_row = NumberIn(words[1]),
                        .rows = NumberIn(words[2]),
                        .pooling = std::nullopt,
                        .out_of_range = out_of_range.value_or(OutOfRange::kIgnore),
                        .wraps = words[4] == "wrap",
                        .ids = ids,
                        .offsets = offsets,
                        .weights = weights,
                        .lists = offsets ? ids.Count(0, ids.rank - 1) : 1,
                        .length = offsets ? ids.dims[ids.rank - 1] : ids.size(),
                        .bags = 0};
  for (const auto& [name, pooling] : kPoolingNames) {
    if (words[3] == name) feature.pooling = pooling;
  }
  Require(feature.rows > 0 && (feature.pooling || words[3] == "none"), "rows, and a known pooling");
  Require(!weights || SameShape(*weights, ids), "a weight for each id");
  if (offsets) {
    RequireIdDtype(*offsets);
    Require(offsets->rank == ids.rank && SameAxes(*offsets, 0, ids, 0, ids.rank - 1) &&
                offsets->dims[ids.rank - 1] > 0,
            "offsets for each list");
  }
  feature.bags = !feature.pooling ? feature.length
                 : offsets        ? offsets->dims[ids.rank - 1] - 1
                                  : ids.dims[0];
  return feature;
}

}  // namespace

std::vector<FeatureArg> FeaturesOf(const Call& call) {
  const auto words = Words(call.Text("slots"));
  const auto ids = call.Operands("ids"), offsets = call.Operands("offsets"),
             weights = call.Operands("weights");
  Require(words.size() == kWordsOfSlot * ids.size(), "a slot for each feature");
  const auto next_if = [](bool wanted, const std::vector<Buffer>& buffers, size_t& used) {
    Require(!wanted || used < buffers.size(), "the offsets and the weights that the slots name");
    return wanted ? std::optional(buffers[used++]) : std::nullopt;
  };
  std::vector<FeatureArg> features;
  for (size_t i = 0, ragged = 0, weighted = 0; i < ids.size(); ++i) {
    const std::string_view* const own = &words[i * kWordsOfSlot];
    features.push_back(FeatureOf(own, ids[i], next_if(own[5] != "dense", offsets, ragged),
                                 next_if(own[5] == "weighted", weights, weighted)));
  }
  return features;
}

PoolFeaturesArgs::PoolFeaturesArgs(const Call& call)
    : features(FeaturesOf(call)), results(call.Results("pooled")) {
  const auto tables = call.Operands("tables");
  const auto bits = Words(call.Text("bits"));
  Require(bits.size() == tables.size(), "bits for each table");
  for (size_t i = 0; i < tables.size(); ++i) {
    const Buffer& table = tables[i];
    const int own = NumberIn(bits[i]);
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
    Require(feature.first_row + feature.rows <= source.table.dims[0], "tables within their arrays");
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
  const auto words = Words(call.Text("sources"));
  Require(words.size() == 2 * features.size(), "sources for each feature");
  int64_t count = 0;
  for (size_t i = 0; i < features.size(); ++i) {
    first_sources.push_back(NumberIn(words[2 * i]));
    source_steps.push_back(NumberIn(words[2 * i + 1]));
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
