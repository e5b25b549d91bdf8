// The handlers that take a sparse gradient.
#include <cmath>
#include <map>

#include "example.h"

namespace jax_aclnn::test {
namespace {

// Draws the terms, and works out the gradient of each row that they name.
struct SparseCall {
  struct Row {
    int64_t first_position;  // In the flattened ids.
    std::vector<double> values;
  };

  SparseCall(Draw& draw, Dtype dtype)
      : real(Widened(dtype)),
        groups(draw.Sizes(draw.Among({0, 0, 1, 2}),
                          draw.Size(std::min<int64_t>(draw.scale / 4, 40)))) {
    const Shape sizes = draw.Sizes(draw.Among({1, 2, 2, 2, 3}),
                                   draw.scale / std::max<int64_t>(Product(groups), 1) + 1);
    row = Shape(sizes.begin() + 1, sizes.end());
    count = sizes[0];
    width = Product(row);
    bound = draw.Size(4 * count + 2);
    Array ids = draw.Ids(groups + Shape{count}, bound);
    std::optional<Array> tables;
    if (groups.empty() && bound > 0 && draw.OneIn(2)) tables = SpreadOverTables(draw, ids);
    const Dtype precision = DrawPrecision(draw, "precision");
    id_dtype = ids.dtype;
    std::optional<Array> sources, scales, factor;
    if (draw.OneIn(2)) sources = Array(draw.IdDtype(), ids.shape);
    if (draw.OneIn(2)) scales = draw.Values(real, ids.shape);
    if (draw.OneIn(2)) factor = draw.Values(real, groups);
    int64_t repeat = sources || draw.OneIn(2) ? 1 : 1 + draw.Size(count);
    while (count % repeat != 0) --repeat;
    const int64_t source_rows = sources ? 1 + draw.Size(count) : count / repeat;
    Array terms = draw.Values(dtype, WithRows(source_rows));

    for (int64_t k = 0; k < ids.size(); ++k) {
      const int64_t id = ids.Integer(k), group = k / count;
      if (id < 0 || id >= bound) {  // Nothing about padding may matter.
        if (sources) sources->SetInteger(k, draw.Stray(source_rows));
        if (scales) scales->SetReal(k, NAN);
        for (int64_t i = 0; !sources && repeat == 1 && i < width; ++i)
          terms.SetReal(k * width + i, NAN);
        continue;
      }
      if (sources) sources->SetInteger(k, draw.Below(source_rows));
      const int64_t source = sources ? group * source_rows + sources->Integer(k) : k / repeat;
      auto& sums = rows.try_emplace(group * bound + id, Row{k, std::vector<double>(width)})
                       .first->second.values;
      for (int64_t i = 0; i < width; ++i) {
        sums[i] =
            Round(sums[i] + Round((scales ? scales->Real(k) : 1) * terms.Real(source * width + i)));
      }
    }
    for (auto& [number, merged] : rows) {
      for (double& value : merged.values)
        value = RoundTo(precision, factor ? Round(factor->Real(number / bound) * value) : value);
    }
    if (sources && !rows.empty() && draw.OneIn(20)) {
      sources->SetInteger(rows.rbegin()->second.first_position,
                          draw.Among<int64_t>({-1, source_rows}));
      example.error = "sources that name rows";
      example.always_raises = true;
    }
    example.operands = {{"rows", terms}, {"ids", ids}};
    example.operands.Add("factor", factor);
    example.operands.Add("tables", tables);
    example.operands.Add("sources", sources);
    example.operands.Add("scales", scales);
    example.integers = {{"axis", groups.size()}, {"bound", bound}};
  }

  // Cuts the ids and the rows into tables, and moves each id that is in range into its own.
  Array SpreadOverTables(Draw& draw, Array& ids) const {
    Array tables(Dtype::kInt32, {1 + draw.Below(std::min<int64_t>(bound, 9)), 3});
    for (int64_t i = 0, k = 0, first = 0, left = tables.shape[0]; left > 0; i += 3, --left) {
      const int64_t end = left == 1 ? count : k + draw.Below(count - k + 1);
      const int64_t rows = 1 + draw.Below(bound - first - left + 1);
      tables.SetInteger(i, end - k);
      tables.SetInteger(i + 1, first);
      tables.SetInteger(i + 2, rows);
      for (; k < end; ++k) {
        if (const int64_t id = ids.Integer(k); 0 <= id && id < bound)
          ids.SetInteger(k, first + id % rows);
      }
      first += rows;
    }
    return tables;
  }

  Dtype DrawPrecision(Draw& draw, const std::string& attribute) {
    const Dtype dtype = draw.OneIn(2) ? real : NarrowerDtype(draw);
    example.texts[attribute] = dtype == real              ? "full"
                               : dtype == Dtype::kFloat16 ? "float16"
                                                          : "bfloat16";
    return dtype;
  }

  static double RoundTo(Dtype dtype, double value) {
    return IsHalf(dtype) ? DecodeHalf(dtype, EncodeHalf(dtype, value)) : value;
  }

  double Round(double value) const { return Rounded(real, value); }
  Shape WithRows(int64_t length) const { return groups + Shape{length} + row; }

  Dtype NarrowerDtype(Draw& draw) const {
    return real == Dtype::kFloat64 ? real : draw.Among({real, Dtype::kFloat16, Dtype::kBfloat16});
  }

  Array Padding() const {
    Array ids(id_dtype, groups + Shape{count});
    for (int64_t k = 0; k < ids.size(); ++k) ids.SetInteger(k, bound);
    return ids;
  }

  Array AtFirstPositions(Dtype dtype) const {
    Array array(dtype, WithRows(count));
    for (const auto& [number, merged] : rows) {
      for (int64_t i = 0; i < width; ++i)
        array.SetReal(merged.first_position * width + i, merged.values[i]);
    }
    return array;
  }

  void ExpectAddedTo(Array table) {
    for (const auto& [number, merged] : rows) {
      for (int64_t i = 0, cell = number * width; i < width; ++i, ++cell) {
        table.SetReal(cell, Round(table.Real(cell) + (0 + merged.values[i])));
      }
    }
    example.expected.Add("table", table);
    example.in_place["table"] = "table";
  }

  Dtype real, id_dtype;
  Shape groups, row;
  int64_t count, width, bound;
  std::map<int64_t, Row> rows;  // By their number in all the groups' tables.
  Example example;
};

Array Magnitudes(Draw& draw, Dtype dtype, const Shape& shape) {
  Array array = draw.Values(dtype, shape);
  for (int64_t k = 0; k < array.size(); ++k) array.SetReal(k, 0.125 + std::abs(array.Real(k)) / 4);
  return array;
}

}  // namespace

Example SparseMerge(Draw& draw) {
  SparseCall call(draw, draw.FloatDtype());
  Array firsts = call.Padding();
  for (const auto& [number, row] : call.rows)
    firsts.SetInteger(row.first_position, number % call.bound);
  if (draw.OneIn(2)) call.example.expected.Add("firsts", firsts);
  call.example.expected.Add("merged", call.AtFirstPositions(call.NarrowerDtype(draw)));
  return call.example;
}

Example SparseAdd(Draw& draw) {
  const Dtype dtype = draw.FloatDtype();
  SparseCall call(draw, draw.OneIn(2) ? Widened(dtype) : dtype);
  const Array table = draw.Values(dtype, call.WithRows(call.bound));
  call.example.operands.Add("table", table);
  call.ExpectAddedTo(table);
  return call.example;
}

Example SparseStep(Draw& draw) {
  const std::string rule =
      draw.Among({"sgd", "adagrad", "rowwise_adagrad", "adam", "rowwise_adam", "ftrl"});
  const bool rowwise = rule.starts_with("rowwise"), adam = rule.ends_with("adam"),
             ftrl = rule == "ftrl";
  SparseCall call(draw, draw.FloatDtype());
  Example& example = call.example;
  const Shape shape = call.WithRows(call.bound);
  std::map<std::string, Array> arrays;
  const auto give = [&](bool wanted, const std::string& name, const Shape& own) {
    if (!wanted) return;
    example.operands.Add(name,
                         arrays.emplace(name, Magnitudes(draw, call.real, own)).first->second);
  };
  give(true, "rate", call.groups);
  give(rule != "sgd" && !ftrl, "eps", call.groups);
  for (const char* name : {"power", "l1", "l2", "beta"}) give(ftrl, name, call.groups);
  give(ftrl, "linear", shape);
  give(adam, "mean_gain", call.groups);
  give(adam, "square_gain", call.groups);
  give(draw.OneIn(2), "decay", call.groups);
  give(rule != "sgd", "squares", rowwise ? call.groups + Shape{call.bound} : shape);
  give(adam, "means", shape);
  give(ftrl, "start", call.groups);  // Some cells have it for their sum, and so are new.
  // A sum in another order could round the other way, so only exact steps are narrowed.
  const bool exact = !rowwise && !ftrl;
  const Dtype precision = exact ? call.DrawPrecision(draw, "step_precision") : call.real;
  const Array table = draw.Values(call.NarrowerDtype(draw), shape);
  const bool decays = arrays.contains("decay"), wants_table = !draw.OneIn(3);
  if (decays || wants_table || ftrl) example.operands.Add("table", table);

  const auto round = [&](double value) { return call.Round(value); };
  for (auto& [number, row] : call.rows) {
    const auto setting = [&, group = number / call.bound](const char* name) {
      return arrays.contains(name) ? arrays.at(name).Real(group) : 0;
    };
    const double rate = setting("rate"), eps = setting("eps"), decay = setting("decay");
    const double mean_gain = setting("mean_gain"), square_gain = setting("square_gain");
    const auto add_to = [&](const char* name, int64_t cell, const auto& change) {
      Array& state = arrays.at(name);
      state.SetReal(cell, state.Real(cell) + round(change(state.Real(cell))));
      return state.Real(cell);
    };
    double square = 0;
    if (rowwise && call.width > 0) {
      for (const double g : row.values) square += g * g / call.width;
      square = add_to("squares", number,
                      [&](double old) { return adam ? square_gain * (square - old) : square; });
    }
    for (int64_t i = 0, cell = number * call.width; i < call.width; ++i, ++cell) {
      const double g = row.values[i];
      double direction = g;
      if (adam)
        direction = add_to("means", cell, [&](double old) { return mean_gain * round(g - old); });
      if (adam && !rowwise)
        square = add_to("squares", cell,
                        [&](double old) { return square_gain * round(round(g * g) - old); });
      if (rule == "adagrad") square = add_to("squares", cell, [&](double) { return g * g; });
      if (rule != "sgd" && !ftrl)
        direction = round(direction / round(round(std::sqrt(square)) + eps));
      row.values[i] = round(-rate * direction);
      if (ftrl) {
        const double before = std::pow(arrays.at("squares").Real(cell), setting("power"));
        if (arrays.at("squares").Real(cell) == setting("start")) {
          const double kept =
              -((before + setting("beta")) / rate + 2 * setting("l2")) * table.Real(cell);
          const double old = arrays.at("linear").Real(cell);
          const double given = std::copysign(std::max(std::abs(old) - setting("l1"), 0.0), old);
          if (g != 0 && std::abs(given - kept) > 1e-5 * std::abs(kept))
            arrays.at("linear").SetReal(cell, kept);
        }
        const double after =
            std::pow(add_to("squares", cell, [&](double) { return g * g; }), setting("power"));
        const double linear = add_to(
            "linear", cell, [&](double) { return g - (after - before) / rate * table.Real(cell); });
        const double shrunk =
            std::copysign(std::max(std::abs(linear) - setting("l1"), 0.0), -linear);
        row.values[i] =
            shrunk / ((after + setting("beta")) / rate + 2 * setting("l2")) - table.Real(cell);
        if (arrays.at("squares").Real(cell) == setting("start")) row.values[i] = 0;
      }
      if (decays) row.values[i] = round(row.values[i] - round(decay * table.Real(cell)));
      row.values[i] = call.RoundTo(precision, row.values[i]);
    }
  }

  for (const char* name : {"means", "squares", "linear"}) {
    if (arrays.contains(name)) example.expected.Add(name, arrays.at(name));
    example.in_place[name] = name;
  }
  if (wants_table) call.ExpectAddedTo(table);
  if (draw.OneIn(2)) example.expected.Add("steps", call.AtFirstPositions(call.real));
  example.texts["rule"] = rule;
  example.exact = exact;
  return example;
}

}  // namespace jax_aclnn::test
