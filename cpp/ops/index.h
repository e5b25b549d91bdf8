// An index operand, and the error for a value of it that is out of range.
#pragma once

#include <string>
#include <vector>

#include "ffi/call.h"
#include "ops/ids.h"

namespace jax_aclnn {

// Views 32- or 64-bit integers as signed, which keeps unsigned ids that are too large out of range.
Ids IdsOf(const Buffer& buffer);

// "2" for one axis, and "(0, 2)" for several.
std::string DescribeCoordinates(const std::vector<int64_t>& coordinates);

// Axes of size 1 among the first `hidden_axes` are there for broadcasting only, and are left out.
std::string DescribePosition(const Buffer& buffer, int64_t position, int64_t hidden_axes);

// The error for the id that `buffer` holds at `position`, which was found at `place`.
[[noreturn]] void ThrowOutOfRange(const Buffer& buffer, int64_t position, const std::string& place,
                                  int64_t bound);

class Index {
 public:
  // Bad ids are an error if the attribute "out_of_range" is "raise", and are skipped otherwise.
  Index(const Call& call, const Buffer& buffer, int64_t bound, int64_t hidden_axes);
  Index(const Index&) = delete;

  const Buffer& buffer() const { return buffer_; }
  Ids ids() const { return ids_; }
  bool raises() const { return raises_; }

  // Under "raise", throws for the first bad id. Kernels skip bad ids and report that they met one,
  // so their handlers need this second pass only then.
  void Check() const { Check(0, buffer_.size()); }
  void Check(int64_t begin, int64_t end) const;

 private:
  Buffer buffer_;
  int64_t bound_, hidden_axes_;
  bool raises_;
  Ids ids_;
  std::vector<int64_t> widened_;
};

}  // namespace jax_aclnn
