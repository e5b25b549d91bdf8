// What a handler sees of one custom call. Only ffi/xla.cc knows that it comes from XLA.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ffi/buffer.h"
#include "ffi/parallel.h"

namespace jax_aclnn {

// Every accessor throws if the call lacks what is asked for.
class Call {
 public:
  // Operands are numbered as in Python, where an optional one is None. Bit i of the attribute
  // "absent" says that operand i was left out.
  virtual std::optional<Buffer> OptionalOperand(int64_t position) const = 0;
  virtual Buffer Result(int64_t position = 0) const = 0;
  virtual int64_t operand_count() const = 0;
  virtual int64_t result_count() const = 0;
  virtual int64_t Integer(std::string_view attribute) const = 0;
  virtual std::string_view Text(std::string_view attribute) const = 0;
  virtual const Workers& workers() const = 0;

  Buffer Operand(int64_t position) const {
    const std::optional<Buffer> operand = OptionalOperand(position);
    Require(operand.has_value(), "every required operand");
    return *operand;
  }

 protected:
  ~Call() = default;
};

using Handler = void (*)(const Call&);

}  // namespace jax_aclnn
