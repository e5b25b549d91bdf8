// sort_segments, and the handlers that walk what it sorted: edge_reduce and edge_dots.
#include <algorithm>
#include <cmath>

#include "example.h"

namespace jax_aclnn::test {
namespace {

// The stable sort of each group's ids. `order` is -1 after the ids that are in range.
struct Sort {
  Sort(const Array& ids, const Shape& groups, int64_t bound)
      : order(Dtype::kInt32, ids.shape),
        starts(Dtype::kInt32, groups + Shape{bound + 1}),
        in_order(Dtype::kInt32, groups) {
    const int64_t count = ids.shape.back();
    for (int64_t group = 0; group < Product(groups); ++group) {
      std::vector<std::vector<int64_t>> segments(bound);
      for (int64_t k = 0; k < count; ++k) {
        const int64_t id = ids.Integer(group * count + k);
        if (0 <= id && id < bound) segments[id].push_back(k);
        order.SetInteger(group * count + k, -1);
      }
      int64_t next = 0, unmoved = 0;
      for (int64_t row = 0; row < bound; ++row) {
        for (const int64_t k : segments[row]) {
          unmoved += k == next;
          order.SetInteger(group * count + next++, k);
        }
        starts.SetInteger(group * (bound + 1) + row + 1, next);
      }
      in_order.SetInteger(group, unmoved == count);
    }
  }

  Array order, starts, in_order;
};

// Rewrites the results of a sort as `Sort` has them, but with the order always written out. Only
// ids that are all in range and ascending must be found to be in order.
void SpellOut(const Sort& expected, Buffers& results) {
  Array &order = results[0].second, &starts = results[1].second, &in_order = results[2].second;
  const int64_t count = order.shape.back(), cuts = starts.shape.back();
  for (int64_t group = 0; group < in_order.size(); ++group) {
    const int64_t first = starts.Integer(group * cuts),
                  end = starts.Integer((group + 1) * cuts - 1);
    if (first < 0 || end > count) Fail("a segment lies outside the order");
    for (int64_t k = 0; k < count; ++k) {
      int64_t position = first + k < end ? first + k : -1;
      if (position >= 0 && !in_order.Integer(group))
        position = order.Integer(group * count + position);
      order.SetInteger(group * count + k, position);
    }
    for (int64_t i = group * cuts; i < (group + 1) * cuts; ++i) {
      starts.SetInteger(i, starts.Integer(i) - first);
    }
    if (!expected.in_order.Integer(group)) in_order.SetInteger(group, 0);
  }
}

// A few values, so that they often tie, and now and then one that is not finite.
Array TyingValues(Draw& draw, Dtype dtype, const Shape& shape, bool finite) {
  Array values(dtype, shape);
  for (int64_t i = 0; i < values.size(); ++i) {
    const bool is_odd = !finite && draw.OneIn(40);
    values.SetReal(i, is_odd ? draw.Among<double>({NAN, INFINITY, -INFINITY})
                             : draw.Among<double>({-2, -1, 1, 2}));
  }
  return values;
}

// Draws the edges, their sort and any keys.
struct EdgeCall {
  EdgeCall(Draw& draw, bool has_keys, bool widens, bool sorts)
      : dtype(widens ? Widened(draw.FloatDtype()) : draw.FloatDtype()),
        groups(draw.Sizes(draw.Among({0, 0, 1, 2}), draw.Size(6))),
        heads(draw.OneIn(2) ? 1 : draw.Size(4)),
        reversed(has_keys && draw.OneIn(2)) {
    const int64_t per_head = draw.scale / std::max<int64_t>(Product(groups) * heads, 1) + 1;
    const Shape sizes = draw.Sizes(2, per_head);
    edges = sizes[0];
    width = sizes[1];
    const bool counts_up = draw.OneIn(4);  // The senders do, as in a segment reduction.
    nodes = counts_up ? edges : draw.Size(2 * edges + 2);
    bound = draw.Size(2 * edges + 2);
    rows = groups + Shape{nodes, heads, width};
    pooled = groups + Shape{bound, heads, width};
    per_edge = groups + Shape{edges, heads};
    senders = draw.Ids(groups + Shape{edges}, nodes);
    for (int64_t k = 0; counts_up && k < senders->size(); ++k) senders->SetInteger(k, k % edges);
    receivers = draw.Ids(groups + Shape{edges}, bound);

    // Of two bad ends, either may be the one that is named.
    Example other_end;
    for (int64_t k = 0; k < senders->size(); ++k) example.Accepts(*senders, k, nodes);
    Example& noted = example.has_bad_id() ? other_end : example;
    for (int64_t k = 0; k < receivers->size(); ++k) noted.Accepts(*receivers, k, bound);
    if (other_end.has_bad_id()) example.error = " at position";

    Sort sort(*receivers, groups, bound);
    for (int64_t k = 0; k < sort.order.size(); ++k) {
      if (sort.in_order.Integer(k / edges)) sort.order.SetInteger(k, INT32_MAX);
    }
    example.operands = {{"senders", *senders},
                        {"receivers", *receivers},
                        {"order", sort.order},
                        {"starts", sort.starts},
                        {"in_order", sort.in_order}};
    if (!sorts) example.operands.erase(example.operands.begin() + 2, example.operands.end());
    if (!sorts && counts_up && draw.OneIn(2)) example.operands.erase(example.operands.begin());
    example.trusted = {"order", "starts", "in_order"};
    example.integers = {{"axis", groups.size()}, {"reversed", reversed}};
    if (!has_keys) return;
    sender_keys = TyingValues(draw, dtype, rows, false);
    receiver_keys = TyingValues(draw, dtype, pooled, false);
    if (draw.OneIn(2)) key_weights = TyingValues(draw, dtype, per_edge, true);
    example.operands.Add("sender_keys", sender_keys);
    example.operands.Add("receiver_keys", receiver_keys);
    example.operands.Add("key_weights", key_weights);
  }

  // Calls visit(cell of the rows, cell of the pooled rows, edge and head) for each term that
  // counts, in the order of the edges.
  template <typename Visit>
  void ForTerms(const Visit& visit) const {
    for (int64_t k = 0; k < senders->size(); ++k) {
      const int64_t group = k / edges, sender = senders->Integer(k),
                    receiver = receivers->Integer(k);
      if (sender < 0 || sender >= nodes || receiver < 0 || receiver >= bound) continue;
      for (int64_t i = 0; i < heads * width; ++i) {
        const int64_t from = (group * nodes + sender) * heads * width + i;
        const int64_t to = (group * bound + receiver) * heads * width + i;
        const int64_t edge = k * heads + i / width;
        if (Counts(from, to, edge)) visit(from, to, edge);
      }
    }
  }

  bool Counts(int64_t from, int64_t to, int64_t edge) const {
    if (!sender_keys) return true;
    double message = sender_keys->Real(from), extreme = receiver_keys->Real(to);
    if (reversed) std::swap(message, extreme);
    if (key_weights) message *= key_weights->Real(edge);
    return std::isnan(message) || message == extreme;
  }

  Dtype dtype;
  Shape groups, rows, pooled, per_edge;
  int64_t heads, edges, width, nodes, bound;
  bool reversed;
  std::optional<Array> senders, receivers, sender_keys, receiver_keys, key_weights;
  Example example;
};

}  // namespace

Example SortSegments(Draw& draw) {
  const Shape groups = draw.Sizes(draw.Among({0, 0, 1, 2}), draw.Size(6));
  const int64_t count = draw.Sizes(1, draw.scale / std::max<int64_t>(Product(groups), 1) + 1)[0];
  const int64_t bound = draw.Size(2 * count + 2);
  const Array ids = draw.Ids(groups + Shape{count}, bound);
  const Sort sort(ids, groups, bound);
  Example example;
  example.operands = {{"ids", ids}};
  example.integers = {{"bound", bound}};
  example.expected = {{"order", sort.order}, {"starts", sort.starts}, {"in_order", sort.in_order}};
  example.normalise = [sort](Buffers& results) { SpellOut(sort, results); };
  return example;
}

Example EdgeReduce(Draw& draw) {
  const std::string reduce = draw.Among({"sum", "sum", "max", "min"});
  const bool sums = reduce == "sum", has_keys = sums && draw.OneIn(2);
  EdgeCall call(draw, has_keys, has_keys, draw.OneIn(2));
  const Dtype wide = Widened(call.dtype);
  const auto values = [&](Dtype dtype, const Shape& shape, bool finite) {
    return sums ? draw.Values(dtype, shape) : TyingValues(draw, dtype, shape, finite);
  };
  const Array rows = values(call.dtype, call.rows, false);
  std::optional<Array> weights;
  if (draw.OneIn(2)) weights = values(wide, call.per_edge, true);
  const auto start = sums ? draw.Initial(wide, call.pooled) : std::nullopt;
  Array pooled = start.value_or(Array(wide, call.pooled)), ties(wide, call.pooled);
  call.ForTerms([&](int64_t from, int64_t to, int64_t edge) {
    const double term = Rounded(wide, (weights ? weights->Real(edge) : 1) * rows.Real(from));
    const double held = pooled.Real(to);
    if (sums) return pooled.SetReal(to, held + term);
    if (term == held || (std::isnan(term) && std::isnan(held))) {
      ties.SetReal(to, ties.Real(to) + 1);
    } else if (!ties.Real(to) || std::isnan(term) ||
               (reduce == "max" ? term > held : term < held)) {
      pooled.SetReal(to, term);
      ties.SetReal(to, 1);
    }
  });
  call.example.operands.Add("rows", rows);
  call.example.operands.Add("weights", weights);
  call.example.operands.Add("start", start);
  call.example.in_place = {{"pooled", "start"}};
  call.example.texts = {{"reduce", reduce}};
  call.example.expected = {{"pooled", pooled}};
  if (!sums && draw.OneIn(2)) call.example.expected.Add("ties", ties);
  return call.example;
}

Example EdgeDots(Draw& draw) {
  EdgeCall call(draw, draw.OneIn(2), true, draw.OneIn(2));
  const Array rows = draw.Values(call.dtype, call.rows);
  const Array pooled = draw.Values(call.dtype, call.pooled);
  Array dots(Dtype::kFloat64, call.per_edge);
  call.ForTerms([&](int64_t from, int64_t to, int64_t edge) {
    dots.SetReal(edge, dots.Real(edge) + rows.Real(from) * pooled.Real(to));
  });
  call.example.operands.Add("rows", rows);
  call.example.operands.Add("pooled", pooled);
  call.example.texts = {{"reduce", "sum"}};
  call.example.expected = {{"dots", dots.As(call.dtype)}};
  call.example.exact = false;
  return call.example;
}

}  // namespace jax_aclnn::test
