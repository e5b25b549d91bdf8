// Jobs on a sparse gradient: merging it, adding it to a table, and an optimizer's step.
//
// An item is a sorted term. args/sparse.h has the meaning of the operands.
#pragma once

#include "core/enums.h"
#include "core/rules.h"
#include "cuda/kernels/runs.h"

namespace jax_aclnn::cuda {

template <typename Half>
INLINE float RoundedTo(float value) {
  Half half;
  Narrow(value, half);
  return Widen(half);
}

INLINE Lanes Rounded(Lanes row, int64_t precision) {
  if (precision == static_cast<int>(Precision::kBfloat16))
    FOR_LANES(i) row[i] = RoundedTo<Bfloat16>(row[i]);
  if (precision == static_cast<int>(Precision::kFloat16))
    FOR_LANES(i) row[i] = RoundedTo<Float16>(row[i]);
  return row;
}

struct Gradient : SortedTerms {
  Floats factor;
  int64_t precision = 0;  // It holds a Precision.

  INLINE Lanes MergedRow(int64_t group, int64_t at, int64_t chunk) const {
    Lanes row = Splat(0);
    AddRun(row, group, at, chunk);
    if (factor) FOR_LANES(i) row[i] *= factor[group];
    return Rounded(row, precision);
  }
};

INLINE float SumOfSquares(const float* values) {
  float sum = 0;
  FOR_LANES(i) sum += values[i] * values[i];
  return sum;
}

// A state for each row needs all of the row's chunks, so this runs first. For each run, it saves
// each chunk's sum of squares, and then the old state, which the step overwrites.
struct MeasureRows : Gradient {
  Floats state, measures;  // [groups, bound] and [groups, count, chunks + 1]

  INLINE void Run(int64_t group, int64_t at, int64_t chunk) const {
    if (!StartsRun(group, at)) return;
    const int64_t first = (group * count + at) * (chunks + 1);
    measures.Set(first + chunk, SumOfSquares(MergedRow(group, at, chunk).lanes));
    if (chunk == 0) measures.Set(first + chunks, state[group * bound + KeyAt(group, at)]);
  }
};

// What a rule of core/rules.h computes with. The rule is given one chunk in place of a row.
struct ChunkMath {
  static INLINE float Sqrt(float value) { return sqrtf(value); }
  static INLINE float Pow(float base, float power) { return powf(base, power); }

  INLINE float MeanSquare(const float* chunk, int64_t) const {
    if (!measures) return SumOfSquares(chunk) / kLanes;
    float sum = 0;
    for (int64_t i = 0; i < chunks; ++i) sum += measures[first + i];
    return sum / (chunks * kLanes);
  }

  Floats measures;  // Absent if a row is one chunk.
  int64_t first, chunks;
};

// Leaves the gradient as it is.
struct NoRule {
  static constexpr RuleInfo kInfo = {.name = "none"};

  static INLINE void Update(const ChunkMath&, RuleRow<float>) {}
};

constexpr bool IsSame(const char* a, const char* b) {
  return *a == *b && (*a == 0 || IsSame(a + 1, b + 1));
}

// Where a rule's operands go. A name that it lacks does not compile.
template <typename Rule>
consteval int Setting(const char* name, int i = 0) {
  return IsSame(Rule::kInfo.settings[i], name) ? i : Setting<Rule>(name, i + 1);
}

template <typename Rule>
consteval int State(const char* name, int i = 0) {
  return IsSame(Rule::kInfo.states[i].name, name) ? i : State<Rule>(name, i + 1);
}

template <typename Rule>
struct StepRows : Gradient {
  Floats settings[kMostSettings], states[kMostStates], measures, decay;
  Floats old_table, table;  // The first is only read. If there is a second, it serves for both.
  Floats merged;
  Integers firsts;
  int64_t step_precision = 0;

  INLINE void Run(int64_t group, int64_t at, int64_t chunk) const {
    const bool starts = StartsRun(group, at);
    const Lanes row = starts ? Step(group, at, chunk) : Splat(0);
    const int64_t position = group * count + TermAt(group, at);
    if (merged) merged.Store(position * chunks + chunk, row);
    if (firsts && chunk == 0) firsts.Set(position, starts ? KeyAt(group, at) : bound);
  }

 private:
  static constexpr int kSettings = Rule::kInfo.setting_count(), kStates = Rule::kInfo.state_count();
  static constexpr bool kPerRow = Rule::kInfo.states[0].per_row;
  static_assert(!Rule::kInfo.states[1].per_row, "MeasureRows saves only the first state");

  INLINE Lanes Step(int64_t group, int64_t at, int64_t chunk) const {
    const int64_t row = group * bound + KeyAt(group, at), cell = row * chunks + chunk;
    const ChunkMath math = {measures, (group * count + at) * (chunks + 1), chunks};
    Lanes step = MergedRow(group, at, chunk), own[kMostStates] = {};
    if (kPerRow) own[0][0] = measures ? measures[math.first + chunks] : states[0][row];
    UNROLL for (int i = kPerRow; i < kStates; ++i) own[i] = states[i].Load(cell);
    Lanes value = table ? table.Load(cell) : old_table ? old_table.Load(cell) : Splat(0);
    CallRule(math, {step.lanes, value.lanes, kLanes}, group, own);
    if (kPerRow && chunk == 0) states[0].Set(row, own[0][0]);
    UNROLL for (int i = kPerRow; i < kStates; ++i) states[i].Store(cell, own[i]);
    if (decay) FOR_LANES(i) step[i] -= decay[group] * value[i];
    step = Rounded(step, step_precision);
    FOR_LANES(i) value[i] += step[i];
    if (table) table.Store(cell, value);
    return step;
  }

  // Gathers the rule's arguments one at a time: the settings, and then the states.
  template <typename... Arguments>
  INLINE void CallRule(const ChunkMath& math, RuleRow<float> row, int64_t group, Lanes* own,
                       Arguments... arguments) const {
    constexpr int kNext = sizeof...(Arguments);
    if constexpr (kNext < kSettings) {
      CallRule(math, row, group, own, arguments..., settings[kNext][group]);
    } else if constexpr (kNext < kSettings + kStates) {
      CallRule(math, row, group, own, arguments..., own[kNext - kSettings].lanes);
    } else {
      Rule::Update(math, row, arguments...);
    }
  }
};

}  // namespace jax_aclnn::cuda
