#include "array.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace jax_aclnn::test {
namespace {

struct HalfFormat {
  explicit HalfFormat(Dtype dtype)
      : fraction_bits(dtype == Dtype::kFloat16 ? 10 : 7),
        bias((1 << (14 - fraction_bits)) - 1),
        one(1 << fraction_bits),
        infinity(0x8000 - one) {}

  int fraction_bits, bias, one, infinity;
};

template <typename T>
T& Element(const Array& array, int64_t i) {
  return reinterpret_cast<T*>(const_cast<char*>(array.bytes.data()))[i];
}

}  // namespace

int64_t Product(const Shape& shape) {
  int64_t product = 1;
  for (const int64_t size : shape) product *= size;
  return product;
}

Shape operator+(Shape a, const Shape& b) {
  for (const int64_t size : b) a.push_back(size);
  return a;
}

void Advance(Shape& at, const Shape& shape) {
  for (size_t axis = shape.size(); axis-- > 0 && ++at[axis] == shape[axis];) at[axis] = 0;
}

double DecodeHalf(Dtype dtype, uint16_t bits) {
  const HalfFormat format(dtype);
  const int magnitude = bits & 0x7fff, exponent = magnitude / format.one;
  double value = std::ldexp(magnitude % format.one + (exponent > 0 ? format.one : 0),
                            std::max(exponent, 1) - format.bias - format.fraction_bits);
  if (magnitude >= format.infinity) value = magnitude == format.infinity ? INFINITY : NAN;
  return bits & 0x8000 ? -value : value;
}

uint16_t EncodeHalf(Dtype dtype, double value) {
  const HalfFormat format(dtype);
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return sign | format.infinity | format.one / 2;
  if (std::isinf(value)) return sign | format.infinity;
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const int units = std::lrint(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  return sign | std::min((exponent + format.bias - 1) * format.one + units, format.infinity);
}

Array::Array(Dtype dtype, Shape shape)
    : dtype(dtype), shape(std::move(shape)), bytes(Product(this->shape) * SizeOf(dtype)) {}

Buffer Array::View() {
  return {bytes.data(), dtype, shape.data(), static_cast<int64_t>(shape.size())};
}

std::string Array::Describe() const {
  constexpr const char* kNames[] = {"bool", "i8",  "i16",  "i32", "i64", "u8",  "u16", "u32",
                                    "u64",  "f16", "bf16", "f32", "f64", "c64", "c128"};
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ",") + std::to_string(size);
  return kNames[static_cast<int>(dtype)] + ("[" + text + "]");
}

int64_t Array::Position(const Shape& at) const {
  int64_t position = 0;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] != 1) position = position * shape[i] + at[i];
  }
  return position;
}

int64_t Array::Integer(int64_t i) const {
  if (dtype == Dtype::kInt32) return Element<int32_t>(*this, i);
  if (SizeOf(dtype) == 1) return Element<uint8_t>(*this, i);
  if (SizeOf(dtype) == 2) return Element<uint16_t>(*this, i);
  return SizeOf(dtype) == 4 ? Element<uint32_t>(*this, i) : Element<uint64_t>(*this, i);
}

void Array::SetInteger(int64_t i, uint64_t value) {
  if (SizeOf(dtype) == 1) Element<uint8_t>(*this, i) = value;
  if (SizeOf(dtype) == 2) Element<uint16_t>(*this, i) = value;
  if (SizeOf(dtype) == 4) Element<uint32_t>(*this, i) = value;
  if (SizeOf(dtype) == 8) Element<uint64_t>(*this, i) = value;
}

double Array::Real(int64_t i) const {
  if (IsHalf(dtype)) return DecodeHalf(dtype, Element<uint16_t>(*this, i));
  return PartOf(dtype) == Dtype::kFloat32 ? Element<float>(*this, i) : Element<double>(*this, i);
}

void Array::SetReal(int64_t i, double value) {
  if (IsHalf(dtype)) Element<uint16_t>(*this, i) = EncodeHalf(dtype, value);
  if (PartOf(dtype) == Dtype::kFloat32) Element<float>(*this, i) = value;
  if (PartOf(dtype) == Dtype::kFloat64) Element<double>(*this, i) = value;
}

void Array::Copy(int64_t i, const Array& from, int64_t k) {
  std::memcpy(&bytes[i * SizeOf(dtype)], &from.bytes[k * SizeOf(dtype)], SizeOf(dtype));
}

void Array::Add(int64_t i, const Array& from, int64_t k) {
  if (IsFloat(dtype)) {
    SetReal(i, Real(i) + from.Real(k));
  } else if (IsComplex(dtype)) {
    for (const int part : {0, 1}) {
      SetReal(2 * i + part, Real(2 * i + part) + from.Real(2 * k + part));
    }
  } else {
    const uint64_t a = Integer(i), b = from.Integer(k);
    SetInteger(i, dtype == Dtype::kBool ? a || b : a + b);
  }
}

Array Array::As(Dtype other) const {
  if (other == dtype) return *this;
  Array result(other, shape);
  for (int64_t i = 0, count = size(); i < count; ++i) result.SetReal(i, Real(i));
  return result;
}

}  // namespace jax_aclnn::test
