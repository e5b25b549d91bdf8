// gather, scatter_add and scatter.
#include <algorithm>
#include <cmath>

#include "example.h"

namespace jax_aclnn::test {
namespace {

struct ElementShapes {
  explicit ElementShapes(Draw& draw, bool is_column = false)
      : values(draw.Sizes(is_column ? 1 : draw.Among({1, 2, 2, 3, 4}), draw.scale)),
        table(values),
        index(values),
        axis(draw.Below(values.size())),
        mapped_axes(draw.OneIn(2) ? draw.Below(axis + 1) : 0) {
    for (int64_t i = 0; i < mapped_axes; ++i) {
      if (draw.OneIn(2)) (draw.OneIn(2) ? table : index)[i] = 1;
    }
    for (size_t i = mapped_axes; i < table.size(); ++i) table[i] += draw.OneIn(4);
    if (draw.OneIn(3)) std::fill(index.begin() + axis + 1, index.end(), 1);
    table[axis] = draw.OneIn(3) ? values[axis] : draw.Size(draw.OneIn(2) ? 6 * values[axis] : 40);
  }

  // Calls visit(cell of the table, value) in index order.
  template <typename Visit>
  void ForPairs(Example& example, const Array& cells, const Array& ids, const Visit& visit) const {
    Shape at(values.size()), cell;
    for (int64_t k = 0, count = Product(values); k < count; ++k, Advance(at, values)) {
      const int64_t position = ids.Position(at);
      if (!example.Accepts(ids, position, table[axis])) continue;
      cell = at;
      cell[axis] = ids.Integer(position);
      visit(cells.Position(cell), k);
    }
    example.integers = {{"axis", axis}, {"mapped_axes", mapped_axes}};
  }

  Shape values, table, index;
  int64_t axis, mapped_axes;
};

void Multiply(Array& cells, int64_t i, const Array& values, int64_t k) {
  if (IsFloat(cells.dtype)) return cells.SetReal(i, cells.Real(i) * values.Real(k));
  if (!IsComplex(cells.dtype)) {
    return cells.SetInteger(i, static_cast<uint64_t>(cells.Integer(i)) * values.Integer(k));
  }
  const auto times = [&](int a, int b) {
    return Rounded(cells.dtype, cells.Real(2 * i + a) * values.Real(2 * k + b));
  };
  const double real = times(0, 0) - times(1, 1), imaginary = times(0, 1) + times(1, 0);
  cells.SetReal(2 * i, real);
  cells.SetReal(2 * i + 1, imaginary);
}

// Whether a[i] is above b[k], which it is not if either is NaN.
bool IsAbove(const Array& a, int64_t i, const Array& b, int64_t k) {
  if (IsFloat(a.dtype)) return a.Real(i) > b.Real(k);
  const int unused_bits = 64 - 8 * SizeOf(a.dtype);
  const uint64_t x = static_cast<uint64_t>(a.Integer(i)) << unused_bits;
  const uint64_t y = static_cast<uint64_t>(b.Integer(k)) << unused_bits;
  const bool is_signed = Dtype::kInt8 <= a.dtype && a.dtype <= Dtype::kInt64;
  return is_signed ? static_cast<int64_t>(x) > static_cast<int64_t>(y) : x > y;
}

}  // namespace

Example Gather(Draw& draw) {
  const ElementShapes shapes(draw);
  const Array table = draw.Values(draw.AnyDtype(), shapes.table);
  const Array ids = draw.Ids(shapes.index, shapes.table[shapes.axis]);
  Array values(table.dtype, shapes.values);
  Example example;
  shapes.ForPairs(example, table, ids,
                  [&](int64_t cell, int64_t k) { values.Copy(k, table, cell); });
  example.operands = {{"table", table}, {"ids", ids}};
  example.expected = {{"values", values}};
  return example;
}

Example ScatterAdd(Draw& draw) {
  const ElementShapes shapes(draw);
  const Dtype dtype = draw.AnyDtype();
  const auto initial = draw.Initial(dtype, shapes.table);
  const Array ids = draw.Ids(shapes.index, shapes.table[shapes.axis]);
  const Array values = draw.Values(dtype, shapes.values);
  Array sums = initial.value_or(Array(dtype, shapes.table)).As(Widened(dtype));
  Example example;
  shapes.ForPairs(example, sums, ids, [&](int64_t cell, int64_t k) { sums.Add(cell, values, k); });
  example.operands = {{"ids", ids}, {"values", values}};
  example.operands.Add("table", initial);
  example.in_place = {{"table", "table"}};
  example.expected = {{"table", sums.As(dtype)}};
  return example;
}

Example Scatter(Draw& draw) {
  ElementShapes shapes(draw, /*is_column=*/draw.OneIn(3));  // Threads share one in another way.
  std::copy_n(shapes.values.begin(), shapes.mapped_axes, shapes.table.begin());
  const Dtype dtype = draw.AnyDtype();
  const std::string reduce = IsComplex(dtype) ? draw.Among({"last", "prod"})
                             : IsHalf(dtype)  ? draw.Among({"last", "max", "min"})
                                              : draw.Among({"last", "prod", "max", "min"});
  const bool includes_self = reduce == "last" || reduce == "prod" || draw.OneIn(2);
  const auto initial = draw.Initial(dtype, shapes.table);
  const Array ids = draw.Ids(shapes.index, shapes.table[shapes.axis]);
  Array values = draw.Values(dtype, shapes.values);
  for (int64_t k = 0; IsFloat(dtype) && reduce != "prod" && k < values.size(); ++k) {
    if (draw.OneIn(40)) values.SetReal(k, draw.Among<double>({NAN, INFINITY, -INFINITY}));
  }
  Array cells = initial.value_or(Array(dtype, shapes.table));
  std::vector<bool> is_started(cells.size(), includes_self);
  const auto replaces = [&](int64_t cell, int64_t k) {
    if (reduce == "last" || !is_started[cell]) return true;
    if (IsFloat(dtype) && std::isnan(values.Real(k))) return true;
    return reduce == "max" ? IsAbove(values, k, cells, cell) : IsAbove(cells, cell, values, k);
  };
  Example example;
  shapes.ForPairs(example, cells, ids, [&](int64_t cell, int64_t k) {
    if (reduce == "prod") return Multiply(cells, cell, values, k);
    if (replaces(cell, k)) cells.Copy(cell, values, k);
    is_started[cell] = true;
  });
  example.operands = {{"ids", ids}, {"values", values}};
  example.operands.Add("table", initial);
  example.integers["include_self"] = includes_self;
  example.texts = {{"reduce", reduce}};
  example.in_place = {{"table", "table"}};
  example.expected = {{"table", cells}};
  return example;
}

}  // namespace jax_aclnn::test
