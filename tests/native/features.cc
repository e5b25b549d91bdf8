// The handlers that read a TableSet's features.
#include <algorithm>
#include <cmath>
#include <span>

#include "example.h"

namespace jax_aclnn::test {
namespace {

// Draws some features of one array, and lists each id's part in its bag.
struct FeaturesCall {
  struct Term {
    int64_t feature, bag, row;  // The row is -1 if the id is skipped.
    double scale;
  };

  FeaturesCall(Draw& draw, int64_t width, bool all_pooled)
      : dtype(draw.FloatDtype()),
        lists(1 + draw.Below(3)),
        batch(lists * draw.Size(draw.scale / (8 * width) + 1)) {
    for (int64_t count = 1 + draw.Below(4); count > 0; --count) Add(draw, all_pooled);
    example.exact = false;
  }

  void Add(Draw& draw, bool all_pooled) {
    const std::string pooling =
        !all_pooled && draw.OneIn(4) ? "none" : draw.Among({"sum", "mean", "sqrtn"});
    const std::string mode = draw.Among({"raise", "pad", "ignore", "ignore", "wrap"});
    const std::string form = draw.Among({"dense", "ragged", "weighted"});
    const int64_t rows = 1 + draw.Size(40), size = draw.Size(5), per_list = batch / lists;
    const bool ragged = form != "dense";
    const int64_t length = ragged ? per_list * size + draw.Below(3) : batch * size;
    const Array ids = draw.Ids(ragged ? Shape{lists, length} : Shape{batch, size}, rows);
    Array offsets(draw.IdDtype(), {lists, per_list + 1}), weights(Widened(dtype), ids.shape);
    for (int64_t k = 0; k < ids.size(); ++k)
      weights.SetReal(k, form == "weighted" ? 0.25 * draw.Below(5) : 1);
    std::vector<int64_t> bag_of(ids.size(), -1);
    for (int64_t k = 0; !ragged && k < ids.size(); ++k) bag_of[k] = k / size;
    for (int64_t bag = 0; ragged && bag < batch; ++bag) {
      const int64_t list = bag / per_list, begin = offsets.Integer(bag + list);
      const int64_t end = std::min(begin + draw.Below(2 * size + 1), length);
      offsets.SetInteger(bag + list + 1, end);
      for (int64_t k = begin; k < end; ++k) bag_of[list * length + k] = bag;
    }

    const int64_t first = terms.size();
    std::vector<double> totals(std::max(batch, ids.size()));
    for (int64_t k = 0; k < ids.size(); ++k) {
      int64_t id = ids.Integer(k);
      if (mode == "wrap") {
        id = ids.dtype == Dtype::kUint64   ? static_cast<uint64_t>(id) % rows
             : ids.dtype == Dtype::kUint32 ? static_cast<uint32_t>(id) % rows
                                           : (id % rows + rows) % rows;
      }
      const bool counts = bag_of[k] >= 0 && 0 <= id && id < rows;
      const bool is_signed = ids.dtype == Dtype::kInt32 || ids.dtype == Dtype::kInt64;
      const bool raises = mode == "raise" || (mode == "pad" && !(is_signed && id == -1));
      if (bag_of[k] >= 0 && !counts && raises) Fails("is out of range");
      const int64_t bag = pooling == "none" ? k : bag_of[k];
      terms.push_back(
          {std::ssize(bags), bag, counts ? bound + id : -1, counts ? weights.Real(k) : 0});
      if (counts) totals[bag] += std::pow(weights.Real(k), pooling == "mean" ? 1 : 2);
    }
    for (Term& term : std::span(terms).subspan(first)) {
      if (term.scale != 0 && pooling == "mean") term.scale /= totals[term.bag];
      if (term.scale != 0 && pooling == "sqrtn") term.scale /= std::sqrt(totals[term.bag]);
    }
    if (ragged && draw.OneIn(30)) {
      offsets.SetInteger(draw.Below(offsets.size()),
                         draw.Among<int64_t>({-1, length + 1, INT32_MAX}));
      Fails("offsets must start at 0");
    }
    example.operands.Add("ids", ids);
    if (ragged) example.operands.Add("offsets", offsets);
    if (form == "weighted") example.operands.Add("weights", weights);
    const auto place = [](const std::string& word, std::vector<std::string> words) {
      return std::ranges::find(words, word) - words.begin();
    };
    auto& slots = example.lists["slots"];
    slots.insert(slots.end(), {0, bound, rows, place(pooling, {"sum", "mean", "sqrtn", "none"}),
                               place(mode, {"raise", "pad", "ignore", "wrap"}),
                               place(form, {"dense", "ragged", "weighted"})});
    example.texts["features"] += "'name'\n";
    bags.push_back(pooling == "none" ? ids.size() : batch);
    bound += rows;
  }

  // Bad offsets are found first.
  void Fails(const std::string& error) {
    if (!example.error.starts_with("offsets")) example.error = error;
    example.always_raises = true;
  }

  Dtype dtype;
  int64_t lists, batch, bound = 0;
  std::vector<int64_t> bags;  // Of each feature.
  std::vector<Term> terms;
  Example example;
};

}  // namespace

Example PoolFeatures(Draw& draw) {
  const bool joined = draw.OneIn(2);
  const int64_t width = 1 + draw.Size(40);
  FeaturesCall call(draw, width, joined);
  const bool is_shard = draw.OneIn(3);
  const int64_t held = is_shard ? draw.Size(call.bound) : call.bound;
  Array shard(Dtype::kInt32, {});
  shard.SetInteger(0, is_shard ? draw.Below(3) : 0);
  if (is_shard) call.example.operands.Add("shard", shard);
  const Array table = draw.Values(call.dtype, {held, width});
  const int64_t count = call.bags.size();
  std::vector<Array> sums;
  for (const int64_t bags : call.bags)
    sums.emplace_back(Dtype::kFloat64, Shape{bags, joined ? count * width : width});
  for (const auto& term : call.terms) {
    Array& own = sums[joined ? 0 : term.feature];
    const int64_t first = (joined ? term.bag * count + term.feature : term.bag) * width;
    const int64_t row = term.row - shard.Integer(0) * held;
    for (int64_t i = 0; 0 <= row && row < held && i < width; ++i) {
      own.SetReal(first + i, own.Real(first + i) + term.scale * table.Real(row * width + i));
    }
  }
  for (int64_t i = 0; i < (joined ? 1 : count); ++i)
    call.example.expected.Add("pooled", sums[i].As(is_shard ? Widened(call.dtype) : call.dtype));
  call.example.operands.Add("tables", table);
  call.example.lists["bits"] = {0};
  call.example.integers = {{"joined", joined}};
  return call.example;
}

Example CheckFeatures(Draw& draw) {
  FeaturesCall call(draw, 1, false);
  call.example.expected = {{"zero", Array(Dtype::kInt32, {})}};
  return call.example;
}

Example FeatureTerms(Draw& draw) {
  FeaturesCall call(draw, 1, false);
  const Shape shape = {std::ssize(call.terms)};
  Array ids(draw.Among({Dtype::kInt32, Dtype::kInt64}), shape), sources = ids,
                                                                scales(Widened(call.dtype), shape);
  for (int64_t k = 0; k < shape[0]; ++k) {
    const auto& term = call.terms[k];
    ids.SetInteger(k, term.row < 0 ? call.bound : term.row);
    sources.SetInteger(k, term.row < 0 ? 0 : term.feature + 7 * term.bag);
    scales.SetReal(k, term.scale);
  }
  auto& numbers = call.example.lists["sources"];
  for (int64_t i = 0; i < std::ssize(call.bags); ++i) numbers.insert(numbers.end(), {i, 7});
  call.example.integers = {{"bound", call.bound}};
  call.example.expected = {{"ids", ids}, {"sources", sources}, {"scales", scales}};
  return call.example;
}

}  // namespace jax_aclnn::test
