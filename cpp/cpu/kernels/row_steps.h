// The optimizers' rules, applied to each distinct row of a sparse gradient.
#pragma once

#include "cpu/kernels/row_sums.h"

namespace jax_aclnn {
namespace {

INLINE float Sqrt(float value) { return __builtin_sqrtf(value); }
INLINE double Sqrt(double value) { return __builtin_sqrt(value); }

template <typename Real>
struct Settings {
  Real rate, epsilon, mean_gain, square_gain;
};

// These two turn `row` from a gradient into a step.
template <typename Real>
INLINE void Adagrad(const Settings<Real> settings, Real* __restrict row, Real* __restrict squares,
                    int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
    squares[i] += row[i] * row[i];
    row[i] = -settings.rate * (row[i] / (Sqrt(squares[i]) + settings.epsilon));
  }
}

template <typename Real>
INLINE void Adam(const Settings<Real> settings, Real* __restrict row, Real* __restrict squares,
                 Real* __restrict means, int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
    means[i] += settings.mean_gain * (row[i] - means[i]);
    squares[i] += settings.square_gain * (row[i] * row[i] - squares[i]);
    row[i] = -settings.rate * (means[i] / (Sqrt(squares[i]) + settings.epsilon));
  }
}

template <typename T>
void StepRowsOf(const RowStep job) {
  using Real = Wide<T>;
  const bool rowwise = job.rule == Rule::kRowwiseAdagrad;
  const int64_t width = job.terms.width, state_width = rowwise ? 1 : width;
  const auto settings = Read<Settings<Real>>(job.settings);
  Real* const squares = reinterpret_cast<Real*>(job.squares);
  Real* const means = reinterpret_cast<Real*>(job.means);
  const int64_t state_bytes = state_width * sizeof(Real);
  const RowPrefetcher fetch_squares(squares, state_bytes, state_bytes);
  const RowPrefetcher fetch_means(means, state_bytes, state_bytes);

  Real* step = reinterpret_cast<Real*>(job.steps);
  const int64_t ahead = fetch_squares.distance();
  for (SortedTerms<T> terms(job.keys, job.terms); terms.Next(); step += state_width) {
    if (squares) terms.FetchAhead(fetch_squares, ahead);
    if (means) terms.FetchAhead(fetch_means, ahead);
    const int64_t offset = terms.id() * state_width;
    Real* const row = rowwise ? reinterpret_cast<Real*>(job.scratch) : step;
    ForStrips<Real>(width, [&](int64_t first, auto sums) INLINE_LAMBDA {
      terms.AddTo(sums, first);
      sums.ForEach([&](auto sum, int64_t i, auto) INLINE_LAMBDA { Store(row + first + i, sum); });
    });
    if (rowwise) {
      squares[offset] += Dot(row, row, width) / width;
      *step = -settings.rate / (Sqrt(squares[offset]) + settings.epsilon);
    } else if (job.rule == Rule::kAdagrad) {
      Adagrad(settings, row, squares + offset, width);
    } else if (job.rule == Rule::kAdam) {
      Adam(settings, row, squares + offset, means + offset, width);
    }
  }
}

void StepRows(const RowStep& job) {
  WithFloat(job.terms.dtype, [&](auto tag) { StepRowsOf<TYPE_OF(tag)>(job); });
}

}  // namespace
}  // namespace jax_aclnn
