// A view of one dense, row-major operand or result, and the checks that handlers make on it.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/dtype.h"

namespace jax_aclnn {

// Handlers throw; the binding turns every exception into an error value before XLA sees it.
inline void Require(bool condition, const char* expectation) {
  if (!condition) throw std::invalid_argument(std::string("expected ") + expectation);
}

// For an id out of range. The binding adds advice, which depends on the op.
struct IndexError : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

struct Buffer {
  char* data;  // It lies on the back end's own device.
  Dtype dtype;
  const int64_t* dims;
  int64_t rank;

  // The number of elements in axes [begin, end).
  int64_t Count(int64_t begin, int64_t end) const;
  int64_t size() const { return Count(0, rank); }
  int64_t element_bytes() const { return SizeOf(dtype); }
  int64_t bytes() const { return size() * element_bytes(); }
  // Elements from one position on `axis` to the next; 0 on an axis of size 1, which broadcasts.
  int64_t Stride(int64_t axis) const { return dims[axis] == 1 ? 0 : Count(axis + 1, rank); }
};

// Whether `count` axes of `a` from `a_begin` exist and equal those of `b` from `b_begin`.
bool SameAxes(const Buffer& a, int64_t a_begin, const Buffer& b, int64_t b_begin, int64_t count);
bool SameShape(const Buffer& a, const Buffer& b);
bool SameType(const Buffer& a, const Buffer& b);  // Shape and dtype.

}  // namespace jax_aclnn
