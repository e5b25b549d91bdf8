// Adding a sparse gradient to a table, and the optimizers' steps.
#include <algorithm>
#include <cmath>

#include "cpu/handlers.h"
#include "example.h"

namespace jax_aclnn::test {
namespace {

struct SparseGradient {
  SparseGradient(Draw& draw, Dtype dtype)
      : sizes(draw.Sizes(2, draw.scale)),
        count(sizes[0]),
        width(std::max<int64_t>(sizes[1], 1)),
        bound(draw.Size(4 * count + 2)),
        ids(draw.Ids({count}, bound)),
        rows(dtype, {}) {
    int64_t row_count = count;
    if (draw.OneIn(2)) {
      row_count = 1 + draw.Size(count);
      sources = Array(draw.IdDtype(), {count});
      for (int64_t k = 0; k < count; ++k) sources->SetInteger(k, draw.Below(row_count));
    }
    rows = draw.Values(dtype, {row_count, width});
    if (draw.OneIn(2)) scales = draw.Values(Widened(dtype), {count});
    for (int64_t k = 0; k < count; ++k) {
      if (0 <= ids.Integer(k) && ids.Integer(k) < bound) terms.push_back(k);
    }
  }

  int64_t Source(int64_t k) const { return sources ? sources->Integer(k) : k; }
  double Scale(int64_t k) const { return scales ? scales->Real(k) : 1; }

  Array Dense() const {
    Array sums(Widened(rows.dtype), {bound, width});
    for (const int64_t k : terms) {
      for (int64_t i = 0; i < width; ++i) {
        const int64_t cell = ids.Integer(k) * width + i;
        const double term = Rounded(sums.dtype, Scale(k) * rows.Real(Source(k) * width + i));
        sums.SetReal(cell, sums.Real(cell) + term);
      }
    }
    return sums;
  }

  Shape sizes;
  int64_t count, width, bound;
  Array ids, rows;
  std::optional<Array> sources, scales;
  std::vector<int64_t> terms;  // The positions of the ids that are in range.
};

constexpr double kRate = 0.125, kEpsilon = 0.25, kMeanGain = 0.5, kSquareGain = 0.0625;

// Advances the state of one cell, and returns its step.
double StepOf(const std::string& rule, double gradient, std::vector<Array>& states, int64_t cell) {
  if (rule == "merge") return gradient;
  double square = states[0].Real(cell), direction = gradient;
  if (rule == "adam") {
    square = (1 - kSquareGain) * square + kSquareGain * gradient * gradient;
    direction = (1 - kMeanGain) * states[1].Real(cell) + kMeanGain * gradient;
    states[1].SetReal(cell, direction);
  } else {
    square += gradient * gradient;
  }
  states[0].SetReal(cell, square);
  return -kRate * direction / (std::sqrt(square) + kEpsilon);
}

// Advances the state of one row, and returns the factor of its gradient.
double RowwiseFactor(const Array& sums, Array& squares, int64_t id) {
  const int64_t width = sums.shape[1];
  double total = 0;
  for (int64_t i = id * width; i < (id + 1) * width; ++i) total += sums.Real(i) * sums.Real(i);
  squares.SetReal(id, squares.Real(id) + total / width);
  return -kRate / (std::sqrt(squares.Real(id)) + kEpsilon);
}

}  // namespace

Example SparseAdd(Draw& draw) {
  const Dtype dtype = draw.FloatDtype();
  const SparseGradient gradient(draw, draw.OneIn(2) ? Widened(dtype) : dtype);
  const Array table = draw.Values(dtype, {gradient.bound, gradient.width});
  Array sums = table.As(Widened(dtype));
  const Array merged = gradient.Dense();
  for (int64_t cell = 0, count = sums.size(); cell < count; ++cell) {
    if (merged.Real(cell) != 0) sums.Add(cell, merged, cell);
  }
  Example example;
  example.handler = cpu::SparseAdd;
  example.operands = {table, gradient.ids, gradient.rows, gradient.sources, gradient.scales};
  example.in_place = {{0, 0}};
  example.expected = {sums.As(dtype)};
  return example;
}

Example SparseStep(Draw& draw) {
  const std::string rule = draw.Among({"merge", "adagrad", "rowwise_adagrad", "adam"});
  const bool rowwise = rule == "rowwise_adagrad";
  SparseGradient gradient(draw, draw.FloatDtype());
  const Dtype real = Widened(gradient.rows.dtype);
  const int64_t width = rowwise ? 1 : gradient.width;
  const Array sums = gradient.Dense();
  Array settings(real, {4});
  int64_t filled = 0;
  for (const double x : {kRate, kEpsilon, kMeanGain, kSquareGain}) settings.SetReal(filled++, x);

  Example example;
  example.handler = cpu::SparseStep;
  example.operands = {settings, gradient.ids, gradient.rows, gradient.sources, gradient.scales};
  example.integers = {{"bound", gradient.bound}};
  example.texts = {{"rule", rule}};
  example.exact = rule == "merge";
  std::vector<Array> states;
  for (int i = 0; i < (rule == "merge" ? 0 : rule == "adam" ? 2 : 1); ++i) {
    Array state = draw.Values(real, {gradient.bound, width});
    for (int64_t k = 0; k < state.size(); ++k) state.SetReal(k, std::abs(state.Real(k)));
    example.in_place[2 + rowwise + i] = example.operands.size();
    example.operands.push_back(state);
    states.push_back(state);
  }

  Array ids(gradient.ids.dtype, {gradient.count}), sources = ids;
  Array steps(real, {gradient.count, width});
  std::stable_sort(gradient.terms.begin(), gradient.terms.end(), [&](int64_t a, int64_t b) {
    return gradient.ids.Integer(a) < gradient.ids.Integer(b);
  });
  int64_t slot = 0;
  double factor = 0;
  for (const int64_t k : gradient.terms) {
    const int64_t id = gradient.ids.Integer(k);
    const bool repeats = slot > 0 && ids.Integer(slot - 1) == id;
    if (repeats && !rowwise) continue;
    if (rowwise) {
      if (!repeats) factor = RowwiseFactor(sums, states[0], id);
      sources.SetInteger(slot, gradient.Source(k));
      steps.SetReal(slot, factor * gradient.Scale(k));
    } else {
      for (int64_t i = 0, cell = id * width; i < width; ++i, ++cell) {
        steps.SetReal(slot * width + i, StepOf(rule, sums.Real(cell), states, cell));
      }
    }
    ids.SetInteger(slot++, id);
  }
  while (slot < gradient.count) ids.SetInteger(slot++, gradient.bound);

  example.expected = {ids, steps};
  if (rowwise) example.expected.push_back(sources);
  for (const Array& state : states) example.expected.push_back(state);
  return example;
}

}  // namespace jax_aclnn::test
