#include "draw.h"

#include <cmath>

namespace jax_aclnn::test {

// SplitMix64.
uint64_t Draw::Bits() {
  uint64_t bits = state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

Dtype Draw::AnyDtype() {
  return OneIn(2) ? FloatDtype() : Dtype(Below(static_cast<int>(Dtype::kComplex128) + 1));
}

Dtype Draw::FloatDtype() {
  return Among({Dtype::kFloat16, Dtype::kBfloat16, Dtype::kFloat32, Dtype::kFloat64});
}

Dtype Draw::IdDtype() {
  return Among({Dtype::kInt32, Dtype::kInt64, Dtype::kUint32, Dtype::kUint64});
}

int64_t Draw::Size(int64_t most) {
  return GoesEmpty() ? 0 : std::lround(std::pow(std::max<int64_t>(most, 1), Below(1001) / 1000.0));
}

Shape Draw::Sizes(int64_t rank, int64_t product) {
  Shape sizes(rank);
  for (int64_t i = 0; i < rank; ++i) {
    sizes[i] = i == rank - 1 && !GoesEmpty() ? product + Below(product / 2 + 1) : Size(product);
    // Whole vectors and cache lines have paths of their own.
    if (sizes[i] > 16 && OneIn(3)) sizes[i] -= sizes[i] % 16;
    product = std::max<int64_t>(product / std::max<int64_t>(sizes[i], 1), 1);
    std::swap(sizes[i], sizes[Below(i + 1)]);
  }
  return sizes;
}

Array Draw::Values(Dtype dtype, const Shape& shape) {
  Array array(dtype, shape);
  const bool inexact = IsFloat(dtype) || IsComplex(dtype);
  for (int64_t i = 0, parts = array.parts(); i < parts; ++i) {
    if (inexact) {
      array.SetReal(i, static_cast<int64_t>(Bits()) * 0x1p-62);
    } else {
      array.SetInteger(i, dtype == Dtype::kBool ? OneIn(4) : Bits());
    }
  }
  return array;
}

Array Draw::Ids(const Shape& shape, int64_t bound) {
  enum { kUniform, kAscending, kSkewed, kEqual };
  Array ids(IdDtype(), shape);
  const int64_t count = ids.size(), rows = std::max<int64_t>(bound, 1), favourite = Below(rows);
  const auto pattern = Among({kUniform, kUniform, kAscending, kSkewed, kEqual});
  for (int64_t i = 0; i < count; ++i) {
    const bool repeats = pattern == kEqual || (pattern == kSkewed && OneIn(2));
    ids.SetInteger(i, repeats ? favourite : pattern == kAscending ? i * rows / count : Below(rows));
  }
  if (count > 0 && OneIn(3)) {
    for (int64_t strays = Size(count); strays > 0; --strays) {
      const int64_t position = Below(count);
      ids.SetInteger(position, Stray(bound));
    }
  }
  return ids;
}

int64_t Draw::Stray(int64_t bound) {
  return Among<int64_t>({-1, bound, ~bound, INT32_MIN, INT32_MAX, int64_t{1} << 32,
                         int64_t{1} << 62, INT64_MIN, INT64_MAX});
}

}  // namespace jax_aclnn::test
