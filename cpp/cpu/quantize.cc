// quantize. Each step rounds as PyTorch's prepack does, because the bytes are a stored format.
#include "args/quantize.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>

#include "cpu/handlers.h"
#include "host/halves.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

// XLA's threads flush subnormal numbers to zero. While this exists, the current thread does not.
class ExactArithmetic {
 public:
  ExactArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~ExactArithmetic() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

// The nearest code, and on a tie the even one. Adding 2^23 rounds away the fraction.
uint8_t NearestCode(float value, float most) {
  return static_cast<uint8_t>(std::min(std::max(0.0f, value), most) + 0x1p23f - 0x1p23f);
}

// Writes `value` as a float16, and returns what that stands for.
float StoreHalf(float value, uint16_t& half) {
  FloatsToHalves(Dtype::kFloat16, reinterpret_cast<char*>(&half), &value, 1);
  HalvesToFloats(Dtype::kFloat16, &value, reinterpret_cast<char*>(&half), 1);
  return value;
}

// These two return whether the scale and the bias fit their dtype.
bool PackBytes(const float* row, int64_t width, float least, float greatest, uint8_t* to) {
  const float span = greatest - least, inverse = 255 / (span + 1e-8f);
  if (!std::isfinite(span)) return false;
  for (int64_t i = 0; i < width; ++i) to[i] = NearestCode((row[i] - least) * inverse, 255);
  const float factors[] = {span / 255, least};
  std::memcpy(to + width, factors, sizeof factors);
  return true;
}

bool PackNibbles(const float* row, int64_t width, float least, float greatest, uint8_t* to) {
  uint16_t factors[2];
  const float bias = StoreHalf(least, factors[1]);
  float scale = StoreHalf((greatest - bias) / 15, factors[0]);
  if (!std::isfinite(scale) || !std::isfinite(bias)) return false;
  if (scale == 0) scale = StoreHalf(1, factors[0]);
  const float inverse = 1 / scale;
  const auto code = [&](int64_t i) { return NearestCode((row[i] - bias) * inverse, 15); };
  for (int64_t i = 0; i < width / 2; ++i) to[i] = code(2 * i) | code(2 * i + 1) << 4;
  std::memcpy(to + width / 2, factors, sizeof factors);
  return true;
}

template <typename Float>
bool AllFinite(const Float* row, int64_t width) {
  int bad = 0;
  for (int64_t i = 0; i < width; ++i) bad |= !std::isfinite(row[i]);
  return !bad;
}

// `room` holds a row of float32, unless the table is float32 already.
RowFault PackRow(const QuantizeArgs& op, const char* from, float* room, uint8_t* to) {
  const Dtype dtype = op.rows.dtype;
  const float* row = dtype == Dtype::kFloat32 ? reinterpret_cast<const float*>(from) : room;
  if (IsHalf(dtype)) HalvesToFloats(dtype, room, from, op.width);
  if (dtype == Dtype::kFloat64) {
    const double* wide = reinterpret_cast<const double*>(from);
    if (!AllFinite(wide, op.width)) return RowFault::kNotFinite;
    std::copy_n(wide, op.width, room);
  } else if (!AllFinite(row, op.width)) {
    return RowFault::kNotFinite;
  }
  float least = row[0], greatest = row[0];  // Of 0.0 and -0.0, these keep the first.
  for (int64_t i = 1; i < op.width; ++i) {
    least = std::min(least, row[i]);
    greatest = std::max(greatest, row[i]);
  }
  const bool fits = (op.bits == 8 ? PackBytes : PackNibbles)(row, op.width, least, greatest, to);
  return fits ? RowFault::kNone : RowFault::kPastTheRange;
}

}  // namespace

void Quantize(const HostCall& call) {
  const QuantizeArgs op(call);
  const int64_t stride = op.width * op.rows.element_bytes();
  PrepareResult(op.data);
  ParallelFor(call.workers(), op.faults.size(), GrainFor(stride), [&](int64_t begin, int64_t end) {
    const Scratch<float> room(op.rows.dtype == Dtype::kFloat32 ? 0 : op.width);
    const ExactArithmetic exact;
    for (int64_t row = begin; row < end; ++row) {
      uint8_t* const to = reinterpret_cast<uint8_t*>(op.data.data) + row * op.row_bytes;
      const RowFault fault = PackRow(op, op.rows.data + row * stride, room.get(), to);
      if (fault != RowFault::kNone) std::memset(to, 0, op.row_bytes);
      reinterpret_cast<int32_t*>(op.faults.data)[row] = static_cast<int32_t>(fault);
    }
  });
}

}  // namespace jax_aclnn::cpu
