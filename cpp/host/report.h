// The handler "report", which raises for a bad index, offset or row that has already been found.
#pragma once

#include "core/call.h"

namespace jax_aclnn {

// finding value -> zero. The operand "finding" is [found, *position]. If the attribute "subject" is
// that of a feature, it is [found, feature, its bound, *position], and "features" has their names,
// one to a line. A negative coordinate is left out. If the subject is "rows", the value is a
// RowFault, and "bound" has the bits of a code.
struct Finding {
  explicit Finding(const Call& call);

  // These read `place` and `value`, which must then be in host memory.
  bool IsFault() const;
  [[noreturn]] void Throw() const;

  Buffer place, value, zero;
  Subject subject;
  int64_t bound;
  std::optional<std::string_view> features;
};

}  // namespace jax_aclnn
