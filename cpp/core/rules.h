// The optimizers of sparse_step. To add one, write its struct and list it in `Rules`.
//
// kInfo names the rule's operands. Update() turns one row's gradient into its step, and advances
// that row's state. After the row it takes the settings and then the states, in the order of kInfo.
// The back end supplies `math`, which has Sqrt(x), Pow(x, y) and MeanSquare(values, width). On a
// GPU, the row is one thread's part of the row, and only MeanSquare() sees the rest.
#pragma once

#include <cstdint>

namespace jax_aclnn {

constexpr int kMostSettings = 8, kMostStates = 3;

struct RuleInfo {
  struct State {
    const char* name = nullptr;
    bool per_row = false;  // One number for each row of the table, not for each cell.
  };

  const char* name;
  const char* settings[kMostSettings] = {};
  State states[kMostStates] = {};  // Only the first may be for each row.
  bool reads_weights = false;

  constexpr int setting_count() const {
    int count = 0;
    while (count < kMostSettings && settings[count]) ++count;
    return count;
  }

  constexpr int state_count() const {
    int count = 0;
    while (count < kMostStates && states[count].name) ++count;
    return count;
  }
};

template <typename Real>
struct RuleRow {
  Real* __restrict step;           // It holds the gradient at first.
  const Real* __restrict weights;  // Only if the rule reads them.
  int64_t width;
};

struct Sgd {
  static constexpr RuleInfo kInfo = {.name = "sgd", .settings = {"rate"}};

  template <typename Math, typename Real>
  static void Update(const Math&, RuleRow<Real> row, Real rate) {
    for (int64_t i = 0; i < row.width; ++i) row.step[i] *= -rate;
  }
};

struct Adagrad {
  static constexpr RuleInfo kInfo = {
      .name = "adagrad", .settings = {"rate", "eps"}, .states = {{.name = "squares"}}};

  template <typename Math, typename Real>
  static void Update(const Math& math, RuleRow<Real> row, Real rate, Real eps,
                     Real* __restrict squares) {
    for (int64_t i = 0; i < row.width; ++i) {
      squares[i] += row.step[i] * row.step[i];
      row.step[i] = -rate * (row.step[i] / (math.Sqrt(squares[i]) + eps));
    }
  }
};

struct RowwiseAdagrad {
  static constexpr RuleInfo kInfo = {.name = "rowwise_adagrad",
                                     .settings = {"rate", "eps"},
                                     .states = {{.name = "squares", .per_row = true}}};

  template <typename Math, typename Real>
  static void Update(const Math& math, RuleRow<Real> row, Real rate, Real eps, Real* square) {
    *square += math.MeanSquare(row.step, row.width);
    const Real factor = -rate / (math.Sqrt(*square) + eps);
    for (int64_t i = 0; i < row.width; ++i) row.step[i] *= factor;
  }
};

// The gains are 1 - beta1 and 1 - beta2. The caller folds the correction for bias into the rest.
struct Adam {
  static constexpr RuleInfo kInfo = {.name = "adam",
                                     .settings = {"rate", "eps", "mean_gain", "square_gain"},
                                     .states = {{.name = "squares"}, {.name = "means"}}};

  template <typename Math, typename Real>
  static void Update(const Math& math, RuleRow<Real> row, Real rate, Real eps, Real mean_gain,
                     Real square_gain, Real* __restrict squares, Real* __restrict means) {
    for (int64_t i = 0; i < row.width; ++i) {
      means[i] += mean_gain * (row.step[i] - means[i]);
      squares[i] += square_gain * (row.step[i] * row.step[i] - squares[i]);
      row.step[i] = -rate * (means[i] / (math.Sqrt(squares[i]) + eps));
    }
  }
};

struct RowwiseAdam {
  static constexpr RuleInfo kInfo = {
      .name = "rowwise_adam",
      .settings = {"rate", "eps", "mean_gain", "square_gain"},
      .states = {{.name = "squares", .per_row = true}, {.name = "means"}}};

  template <typename Math, typename Real>
  static void Update(const Math& math, RuleRow<Real> row, Real rate, Real eps, Real mean_gain,
                     Real square_gain, Real* __restrict square, Real* __restrict means) {
    *square += square_gain * (math.MeanSquare(row.step, row.width) - *square);
    const Real factor = -rate / (math.Sqrt(*square) + eps);
    for (int64_t i = 0; i < row.width; ++i) {
      means[i] += mean_gain * (row.step[i] - means[i]);
      row.step[i] = factor * means[i];
    }
  }
};

// `power` is the exponent of the sum of squares, which is not negative. A rate of 0 changes
// nothing. A cell whose sum of squares is still `start` has had no gradient. The class of this name
// in jax_aclnn/_optim/rules.py explains what happens to such a cell.
struct Ftrl {
  static constexpr RuleInfo kInfo = {.name = "ftrl",
                                     .settings = {"rate", "power", "l1", "l2", "beta", "start"},
                                     .states = {{.name = "squares"}, {.name = "linear"}},
                                     .reads_weights = true};

  template <typename Math, typename Real>
  static void Update(const Math& math, RuleRow<Real> row, Real rate, Real power, Real l1, Real l2,
                     Real beta, Real start, Real* __restrict squares, Real* __restrict linear) {
    const Real past_start = start * (1 + static_cast<Real>(sizeof(Real) == 4 ? 0x1p-23 : 0x1p-52));
    const auto magnitude = [](Real x) { return x < 0 ? -x : x; };
    const auto excess_of = [=](Real sum) { return (sum < -l1 ? -l1 : sum > l1 ? l1 : sum) - sum; };
    const auto update = [=](const auto& raised) {
      const Real damping = 2 * l2 + beta / rate;
      for (int64_t i = 0; i < row.width; ++i) {
        const Real gradient = row.step[i], weight = row.weights[i];
        const Real old_squares = squares[i], old_sum = linear[i], square = gradient * gradient;
        const bool is_new = old_squares == start, waits = is_new & (square == 0);
        const Real grown = old_squares + square;
        const Real new_squares = grown == start ? past_start : grown;
        const Real before = raised(old_squares), after = raised(new_squares);
        const Real pull = (before / rate + damping) * weight;
        const bool is_off = magnitude(excess_of(old_sum) - pull) > Real{1e-5} * magnitude(pull);
        const Real sum =
            ((is_new & is_off) ? -pull : old_sum) + (gradient - (after - before) / rate * weight);
        const Real excess = excess_of(sum);
        const Real step = excess / (excess == 0 ? 1 : after / rate + damping) - weight;
        squares[i] = waits ? old_squares : new_squares;
        linear[i] = waits ? old_sum : sum;
        row.step[i] = waits ? 0 : step;
      }
    };
    if (rate == 0) {
      for (int64_t i = 0; i < row.width; ++i) row.step[i] = 0;
    } else if (power == Real{0.5}) {
      update([&](Real x) { return math.Sqrt(x); });
    } else {
      update([&](Real x) { return math.Pow(x, power); });
    }
  }
};

// A rule's number is its position here.
template <typename... Rule>
struct RuleList {
  static constexpr RuleInfo kInfos[] = {Rule::kInfo...};
};

using Rules = RuleList<Sgd, Adagrad, RowwiseAdagrad, Adam, RowwiseAdam, Ftrl>;

}  // namespace jax_aclnn
