// Dtypes, and arithmetic on dense runs of elements.
#pragma once

#include <initializer_list>

#include "state.h"

namespace cannsim {

enum Dtype {
  kFloat32 = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 6,
  kUint16 = 7,
  kUint32 = 8,
  kInt64 = 9,
  kUint64 = 10,
  kFloat64 = 11,
  kBool = 12,
  kComplex64 = 16,
  kComplex128 = 17,
  kBfloat16 = 27,
};

// A set of dtypes, one bit each.
using Dtypes = uint64_t;
constexpr Dtypes dtypes(std::initializer_list<Dtype> members) {
  Dtypes set = 0;
  for (const Dtype member : members) set |= Dtypes{1} << member;
  return set;
}
constexpr bool among(int dtype, Dtypes set) { return dtype >= 0 && dtype < 64 && set >> dtype & 1; }

constexpr Dtypes kHalves = dtypes({kFloat16, kBfloat16});
constexpr Dtypes kFloats = kHalves | dtypes({kFloat32});
constexpr Dtypes kIndices = dtypes({kInt32, kInt64});
constexpr Dtypes kComplexes = dtypes({kComplex64, kComplex128});
constexpr Dtypes kWideUnsigned = dtypes({kUint16, kUint32, kUint64});
constexpr Dtypes kOrdinary = kFloats | kIndices | dtypes({kFloat64, kInt8, kInt16, kUint8, kBool});

template <class T>
T* as(Bytes& bytes) {
  return reinterpret_cast<T*>(bytes.data());
}

size_t item_size(int dtype);  // 1 for a dtype that no op takes
Bytes cast(Bytes values, int from, int to);
void scale(Bytes& values, int dtype, const Scalar& factor);

enum class Order { kForwards, kBackwards, kScrambled };  // scrambled anew each time

// Adds the i-th run of `source` at element `starts[i]` of `target`, unless that is negative.
// Every addition rounds to `dtype`.
void accumulate(Bytes& target, Bytes source, int dtype, const Shape& starts, int64_t run,
                Order order);

// Multiplies element `positions[i]` of `target` by element i of `source`.
void multiply(Bytes& target, Bytes source, int dtype, const Shape& positions);

}  // namespace cannsim
