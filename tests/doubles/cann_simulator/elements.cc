#include "elements.h"

#include <algorithm>
#include <bit>
#include <type_traits>

namespace cannsim {
namespace {

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? wide >> 16 | 0x40 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;
  Float16(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
    const float magnitude = std::bit_cast<float>(wide);
    if (!(magnitude < 65520.0f)) {
      bits = value != value ? 0x7E00 : 0x7C00;
    } else if (magnitude < 0x1p-14f) {
      // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds.
      bits = std::bit_cast<uint32_t>(magnitude + 0.5f) & 0x7FF;
    } else {
      bits = (wide - (112 << 23) + 0xFFF + (wide >> 13 & 1)) >> 13;
    }
    bits |= std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  }
  operator float() const {
    const uint32_t rest = bits & 0x7FFF, rebias = rest >= 0x7C00 ? 224 : 112;
    const float magnitude =
        rest < 0x400 ? rest * 0x1p-24f : std::bit_cast<float>((rest << 13) + (rebias << 23));
    return bits & 0x8000 ? -magnitude : magnitude;
  }
};

// Any byte is a valid value, unlike with bool. Rounding a sum to it gives OR.
struct Boolean {
  uint8_t byte;
  Boolean(float value) : byte(value != 0) {}
  operator float() const { return byte != 0; }
};

// Calls `body` with a null pointer to the dtype's C++ type, or to that of a complex dtype's parts.
template <class Body>
void with_type(int dtype, Body body) {
  // clang-format off
  switch (dtype) {
    case kFloat32: case kComplex64: return body(static_cast<float*>(nullptr));
    case kFloat64: case kComplex128: return body(static_cast<double*>(nullptr));
    case kFloat16: return body(static_cast<Float16*>(nullptr));
    case kBfloat16: return body(static_cast<Bfloat16*>(nullptr));
    case kBool: return body(static_cast<Boolean*>(nullptr));
    case kInt8: return body(static_cast<int8_t*>(nullptr));
    case kInt16: return body(static_cast<int16_t*>(nullptr));
    case kInt32: return body(static_cast<int32_t*>(nullptr));
    case kInt64: return body(static_cast<int64_t*>(nullptr));
    case kUint16: return body(static_cast<uint16_t*>(nullptr));
    case kUint32: return body(static_cast<uint32_t*>(nullptr));
    case kUint64: return body(static_cast<uint64_t*>(nullptr));
    default: return body(static_cast<uint8_t*>(nullptr));
  }
  // clang-format on
}

// The type to compute in. For integers it is unsigned, so that they wrap.
template <class T>
using Arithmetic = std::conditional_t<std::is_integral_v<T>, uint64_t,
                                      std::conditional_t<std::is_class_v<T>, float, T>>;

size_t parts(int dtype) { return among(dtype, kComplexes) ? 2 : 1; }

// Converts through `Middle`, which must hold every value of `from` exactly.
template <class Middle>
Bytes cast_through(Bytes& values, int from, int to) {
  const size_t count = values.size() / item_size(from), step_in = parts(from), step_out = parts(to);
  Bytes result(count * item_size(to));
  Middle block[256];
  for (size_t part = 0; part < std::min(step_in, step_out); ++part) {
    for (size_t first = 0; first < count; first += 256) {
      const size_t length = std::min<size_t>(256, count - first);
      with_type(from, [&]<class T>(T*) {
        const T* in = as<T>(values) + first * step_in + part;
        for (size_t i = 0; i < length; ++i) block[i] = static_cast<Middle>(in[i * step_in]);
      });
      with_type(to, [&]<class T>(T*) {
        T* out = as<T>(result) + first * step_out + part;
        for (size_t i = 0; i < length; ++i) out[i * step_out] = static_cast<T>(block[i]);
      });
    }
  }
  return result;
}

Shape turns(size_t count, Order order) {
  Shape result(count);
  for (size_t i = 0; i < count; ++i) result[i] = order == Order::kBackwards ? count - 1 - i : i;
  static uint64_t seed = 0;  // guarded by the state's mutex
  for (size_t i = count; order == Order::kScrambled && i > 1; --i) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    std::swap(result[i - 1], result[(seed >> 33) % i]);
  }
  return result;
}

}  // namespace

size_t item_size(int dtype) {
  size_t size = 0;
  with_type(dtype, [&]<class T>(T*) { size = sizeof(T) * parts(dtype); });
  return size;
}

Bytes cast(Bytes values, int from, int to) {
  if (from == to) return values;
  if (among(from, kFloats | kComplexes | dtypes({kFloat64}))) {
    return cast_through<double>(values, from, to);
  }
  return cast_through<int64_t>(values, from, to);
}

void scale(Bytes& values, int dtype, const Scalar& factor) {
  Bytes converted = cast(factor.value, factor.dtype, dtype);
  with_type(dtype, [&]<class T>(T*) {
    const Arithmetic<T> by = *as<T>(converted);
    T* value = as<T>(values);
    for (size_t i = 0; i < values.size() / sizeof(T); ++i) {
      value[i] = static_cast<Arithmetic<T>>(value[i]) * by;
    }
  });
}

void accumulate(Bytes& target, Bytes source, int dtype, const Shape& starts, int64_t run,
                Order order) {
  const size_t step = parts(dtype), length = run * step;
  const Shape sequence = turns(starts.size(), order);
  with_type(dtype, [&]<class T>(T*) {
    for (const int64_t i : sequence) {
      if (starts[i] < 0) continue;
      T* sum = as<T>(target) + starts[i] * step;
      const T* term = as<T>(source) + i * length;
      for (size_t j = 0; j < length; ++j) {
        sum[j] = static_cast<Arithmetic<T>>(sum[j]) + static_cast<Arithmetic<T>>(term[j]);
      }
    }
  });
}

void multiply(Bytes& target, Bytes source, int dtype, const Shape& positions) {
  const size_t step = parts(dtype);
  with_type(dtype, [&]<class T>(T*) {
    for (size_t i = 0; i < positions.size(); ++i) {
      T* product = as<T>(target) + positions[i] * step;
      const T* factor = as<T>(source) + i * step;
      const Arithmetic<T> a = product[0], c = factor[0];
      if (step == 1) {
        product[0] = a * c;
      } else {
        const Arithmetic<T> b = product[1], d = factor[1];
        product[0] = a * c - b * d;
        product[1] = a * d + b * c;
      }
    }
  });
}

}  // namespace cannsim
