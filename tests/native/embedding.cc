// embedding, index_add and index_copy, and the handlers that compute nothing.
#include "example.h"

namespace jax_aclnn::test {
namespace {

struct RowShapes {
  explicit RowShapes(Draw& draw) {
    groups =
        draw.Sizes(draw.Among({0, 0, 1, 2}), draw.Size(std::min<int64_t>(draw.scale / 4, 300)));
    const int64_t per_group = draw.scale / std::max<int64_t>(Product(groups), 1) + 1;
    const int64_t count_axes = draw.Among({0, 1, 1, 1, 2}), row_axes = draw.Among({0, 1, 1, 2});
    const Shape sizes = draw.Sizes(count_axes + row_axes, per_group);
    const Shape count(sizes.begin(), sizes.begin() + count_axes);
    const Shape row(sizes.begin() + count_axes, sizes.end());
    width = Product(row);
    bound = draw.Size(4 * per_group / std::max<int64_t>(width, 1) + 2);
    table = groups + Shape{bound} + row;
    index = groups + count;
    walked = index;
    values = walked + row;
    for (size_t i = 0; i < groups.size(); ++i) index[i] = draw.OneIn(3) ? 1 : index[i];
  }

  // Calls visit(cell of the table, value) in index order.
  template <typename Visit>
  void ForPairs(Example& example, const Array& ids, const Visit& visit) const {
    const int64_t rows = Product(walked);
    for (int64_t k = 0; rows == 0 && k < ids.size(); ++k) example.Accepts(ids, k, bound);
    Shape at(walked.size());
    for (int64_t k = 0; k < rows; ++k, Advance(at, walked)) {
      const int64_t position = ids.Position(at), group = k / (rows / Product(groups));
      if (!example.Accepts(ids, position, bound)) continue;
      const int64_t row = group * bound + ids.Integer(position);
      for (int64_t i = 0; i < width; ++i) visit(row * width + i, k * width + i);
    }
    example.integers["axis"] = groups.size();
  }

  Shape groups, table, index, walked, values;
  int64_t bound, width;
};

Example Lookup(Draw& draw, bool fills) {
  const RowShapes shapes(draw);
  const Array table = draw.Values(draw.AnyDtype(), shapes.table);
  const Array ids = draw.Ids(shapes.index, shapes.bound);
  const auto fill = fills ? std::optional(draw.Values(table.dtype, Shape{})) : std::nullopt;
  Array values(table.dtype, shapes.values);
  for (int64_t k = 0; fill && k < values.size(); ++k) values.Copy(k, *fill, 0);
  Example example;
  shapes.ForPairs(example, ids, [&](int64_t cell, int64_t k) { values.Copy(k, table, cell); });
  example.operands = {{"table", table}, {"ids", ids}};
  example.operands.Add("fill", fill);
  example.expected = {{"values", values}};
  return example;
}

}  // namespace

Example Embedding(Draw& draw) { return Lookup(draw, /*fills=*/false); }

Example Take(Draw& draw) { return Lookup(draw, /*fills=*/true); }

Example IndexAdd(Draw& draw) {
  const RowShapes shapes(draw);
  const Dtype dtype = draw.AnyDtype();
  const auto initial = draw.Initial(dtype, shapes.table);
  const Array ids = draw.Ids(shapes.index, shapes.bound);
  const Array values = draw.Values(draw.OneIn(3) ? Widened(dtype) : dtype, shapes.values);
  Array sums = initial.value_or(Array(dtype, shapes.table)).As(Widened(dtype));
  Example example;
  shapes.ForPairs(example, ids, [&](int64_t cell, int64_t k) { sums.Add(cell, values, k); });
  example.operands = {{"ids", ids}, {"values", values}};
  example.operands.Add("table", initial);
  example.in_place = {{"table", "table"}};
  example.expected = {{"table", sums.As(dtype)}};
  return example;
}

Example IndexCopy(Draw& draw) {
  const RowShapes shapes(draw);
  const Dtype dtype = draw.AnyDtype();
  const auto initial = draw.Initial(dtype, shapes.table);
  const Array ids = draw.Ids(shapes.index, shapes.bound);
  const Array values = draw.Values(dtype, shapes.values);
  Array table = initial.value_or(Array(dtype, shapes.table));
  Example example;
  example.operands = {{"ids", ids}, {"values", values}};
  example.operands.Add("table", initial);
  shapes.ForPairs(example, ids, [&](int64_t cell, int64_t k) { table.Copy(cell, values, k); });
  example.in_place = {{"table", "table"}};
  example.expected = {{"table", table}};
  return example;
}

Example After(Draw& draw) {
  Example example;
  for (int64_t i = draw.Below(3); i > 0; --i)
    example.operands.Add("reads", draw.Values(draw.AnyDtype(), {i}));
  example.expected = {{"zero", Array(draw.AnyDtype(), {})}};
  return example;
}

Example CheckIndex(Draw& draw) {
  const int64_t bound = draw.Size(int64_t{1} << 34);
  const Array ids = draw.Ids(draw.Sizes(draw.Below(3), draw.scale), bound);
  Example example;
  for (int64_t k = 0; k < ids.size(); ++k) example.Accepts(ids, k, bound);
  example.operands = {{"ids", ids}};
  example.integers = {{"bound", bound}, {"hidden_axes", draw.Below(3)}};
  example.expected = {{"zero", Array(ids.dtype, {})}};
  return example;
}

Example Report(Draw& draw) {
  Array finding(draw.IdDtype(), {3}), value(Dtype::kInt64, {});
  finding.SetInteger(0, draw.OneIn(2));
  finding.SetInteger(2, 7);
  value.SetInteger(0, draw.Stray(5));
  const bool offsets = draw.OneIn(2);
  Example example;
  example.operands = {{"finding", finding}, {"value", value}};
  example.integers = {{"bound", 5}};
  example.texts = {{"subject", offsets ? "offsets" : "index"}};
  example.expected = {{"zero", Array(Dtype::kInt32, {})}};
  example.always_raises = finding.Integer(0) != 0;
  if (example.always_raises) {
    example.error =
        (offsets ? "got " : "index ") + std::to_string(value.Integer(0)) + " at position (0, 7)";
  }
  return example;
}

}  // namespace jax_aclnn::test
