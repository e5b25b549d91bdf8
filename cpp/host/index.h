// An index operand in host memory, and the error for a value of it that is out of range.
#pragma once

#include <string>
#include <vector>

#include "args/common.h"
#include "host/ids.h"
#include "host/parallel.h"

namespace jax_aclnn {

// Views 32- or 64-bit integers as signed, which keeps unsigned ids that are too large out of range.
Ids IdsOf(const Buffer& buffer);

// Whether they all lie in [least, bound), where `least` is 0 or -1.
bool AllInRange(Ids ids, int64_t count, int64_t bound, int least = 0);

// Whether an id of -1 is padding.
inline bool Pads(Dtype dtype, OutOfRange mode) {
  return mode == OutOfRange::kPad && (dtype == Dtype::kInt32 || dtype == Dtype::kInt64);
}

// The position of the first id in [begin, end) that is an error in that mode, or else `end`.
int64_t FirstBadId(Ids ids, Dtype dtype, int64_t begin, int64_t end, int64_t bound,
                   OutOfRange mode);

// "2" for one axis, and "(0, 2)" for several.
std::string DescribeCoordinates(const std::vector<int64_t>& coordinates);

// Axes of size 1 among the first `hidden_axes` are there for broadcasting only, and are left out.
std::vector<int64_t> CoordinatesOf(const Buffer& buffer, int64_t position, int64_t hidden_axes);
std::string DescribePosition(const Buffer& buffer, int64_t position, int64_t hidden_axes);

// What follows a position in a TableSet's error. `names` has a line for each feature.
std::string OfFeature(std::string_view names, int64_t number);

// The error for the id that `buffer` holds at `position`, which was found at `place`.
[[noreturn]] void ThrowOutOfRange(const Buffer& buffer, int64_t position, const std::string& place,
                                  int64_t bound);

class Index {
 public:
  explicit Index(const IndexArg& arg);
  Index(const Index&) = delete;

  Ids ids() const { return ids_; }
  bool pads() const { return Pads(arg_.buffer.dtype, arg_.out_of_range); }

  bool AllInRange(int64_t begin, int64_t end) const {
    return jax_aclnn::AllInRange(ids_ + begin, end - begin, arg_.bound);
  }

  // Throws for the first id that is an error. Kernels skip ids out of range and report that they
  // met one, so their handlers need this second pass only then.
  void Check(const Workers& workers = CallingThread()) const;
  void Check(int64_t begin, int64_t end) const;

 private:
  IndexArg arg_;
  Ids ids_;
  std::vector<int64_t> widened_;
};

}  // namespace jax_aclnn
