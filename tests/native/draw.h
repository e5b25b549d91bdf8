// Seeded random shapes, values and ids, the same on every machine.
#pragma once

#include <initializer_list>
#include <optional>

#include "array.h"

namespace jax_aclnn::test {

class Draw {
 public:
  // `scale` is about how many elements the larger arrays of a call should have.
  Draw(uint64_t seed, int64_t scale) : scale(scale), state_(seed) {}

  uint64_t Bits();
  int64_t Below(int64_t bound) { return Bits() % bound; }
  bool OneIn(int64_t times) { return Below(times) == 0; }
  template <typename T>
  T Among(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  Dtype AnyDtype();  // Floats most often.
  Dtype FloatDtype();
  Dtype IdDtype();

  // From 1 to `most`, each order of magnitude equally likely. Small calls sometimes get 0.
  int64_t Size(int64_t most);
  // `rank` sizes whose product is about `product`. Small calls sometimes get a 0.
  Shape Sizes(int64_t rank, int64_t product);

  // Floats are of moderate size, and integers cover their range.
  Array Values(Dtype dtype, const Shape& shape);
  // What a sum starts from: values, or nothing for zeros.
  std::optional<Array> Initial(Dtype dtype, const Shape& shape) {
    return OneIn(3) ? std::nullopt : std::optional(Values(dtype, shape));
  }
  // Uniform, ascending, skewed or all equal, and sometimes with ids out of range among them.
  Array Ids(const Shape& shape, int64_t bound);
  // Just outside [0, bound), or at a limit of 32 or 64 bits.
  int64_t Stray(int64_t bound);

  const int64_t scale;

 private:
  bool GoesEmpty() { return scale < 1000 && OneIn(20); }

  uint64_t state_;
};

}  // namespace jax_aclnn::test
