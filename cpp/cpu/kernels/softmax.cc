// The passes of a softmax over segments of narrow rows.
#include "cpu/kernels/numbers.h"

namespace jax_aclnn {
namespace {

// For x <= 0 or NaN, to about one unit in the last place. What would be subnormal is zero.
template <int kCount>
INLINE Vector<float, kCount> Exp(Constant<kCount>, Vector<float, kCount> x) {
  using Floats = Vector<float, kCount>;
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  // The logarithm of 2 in two parts, of which the first times an exponent is exact.
  constexpr float kLn2 = 0.6931471805599453, kHigh = 0x1.62ep-1f;
  constexpr float kLow = 0.6931471805599453 - static_cast<double>(kHigh);
  const Floats shifted = x * (1 / kLn2) + kRounder, exponent = shifted - kRounder;
  const Floats rest = x - exponent * kHigh - exponent * kLow;
  constexpr float kTaylor[] = {1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1, 1};
  Floats series = Floats{} + 1.0f / 5040;
  for (const float coefficient : kTaylor) series = series * rest + coefficient;
  const auto power = BitCast<Floats>((BitCast<Vector<uint32_t, kCount>>(shifted) + 127) << 23);
  return x < -87.3f ? Floats{} : series * power;
}

template <typename Floats>
INLINE Floats Greater(Floats a, Floats b) {
  return a > b ? a : b;
}

// As vectors, since GCC would branch on scalars, and be wrong half the time.
INLINE float Greater(float a, float b) {
  return Greater(Vector<float, 4>{a}, Vector<float, 4>{b})[0];
}

template <typename Id, typename Heads>
bool SoftmaxPassOf(const SoftmaxPass job, const Id* ids, const Heads heads) {
  using Stage = SoftmaxPass::Stage;
  bool all_valid = true;
  // Calls body(offset in the list, offset in the table, lanes) across each id's row.
  const auto for_cells = [&](const auto& body) INLINE_LAMBDA {
    for (int64_t k = job.begin; k < job.end; ++k) {
      const int64_t id = ids[k];
      if (__builtin_expect(InRange(id, job.bound), true)) {
        ForLanes<float>(heads, [&](int64_t i, auto lanes)
                                   INLINE_LAMBDA { body(k * heads + i, id * heads + i, lanes); });
      } else {
        all_valid = false;
        if (job.stage == Stage::kDivide || job.stage == Stage::kExp)
          Clear(job.shares + k * heads, heads);
      }
    }
  };
  if (job.stage == Stage::kMax) {
    // A NaN is passed over here, and spoils its segment through the sum.
    for_cells([&](int64_t at, int64_t cell, auto lanes) INLINE_LAMBDA {
      const auto logit = Load(lanes, job.logits + at), largest = Load(lanes, job.table + cell);
      Store(job.table + cell, Greater(logit, largest));
    });
  } else if (job.stage == Stage::kExp) {
    for_cells([&](int64_t at, int64_t cell, auto lanes) INLINE_LAMBDA {
      Store(job.shares + at, Load(lanes, job.logits + at) - Load(lanes, job.table + cell));
    });
    float* const shares = job.shares + job.begin * heads;
    ForLanes<float>((job.end - job.begin) * heads, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      Store(shares + i, Exp(lanes, Load(lanes, shares + i)));
    });
  } else if (job.stage == Stage::kSum) {
    for_cells([&](int64_t at, int64_t cell, auto lanes) INLINE_LAMBDA {
      Store(job.table + cell, Load(lanes, job.table + cell) + Load(lanes, job.shares + at));
    });
  } else {
    for_cells([&](int64_t at, int64_t cell, auto lanes) INLINE_LAMBDA {
      Store(job.shares + at, Load(lanes, job.shares + at) / Load(lanes, job.table + cell));
    });
  }
  return all_valid;
}

bool Softmax(const SoftmaxPass& job) {
  return job.ids.Visit([&](const auto* ids) {
    if (job.heads == 1) return SoftmaxPassOf(job, ids, Constant<1>{});
    return job.heads == 4 ? SoftmaxPassOf(job, ids, Constant<4>{})
                          : SoftmaxPassOf(job, ids, job.heads);
  });
}

}  // namespace

void KERNEL_LEVEL::ListSoftmax(Kernels& kernels) { kernels.softmax = Softmax; }

}  // namespace jax_aclnn
