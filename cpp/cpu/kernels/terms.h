// Finds the row of each term.
#pragma once

#include "cpu/kernels/caches.h"

namespace jax_aclnn {
namespace {

class TermSources {
 public:
  INLINE explicit TermSources(const Terms& terms)
      : sources_(terms.sources),
        reciprocal_(terms.repeat > 1 ? UINT64_MAX / terms.repeat + 1 : 0) {}

  INLINE int64_t operator[](int64_t k) const {
    if (reciprocal_) return static_cast<__uint128_t>(reciprocal_) * static_cast<uint64_t>(k) >> 64;
    return sources_.data ? sources_[k] : k;
  }

 private:
  const Ids sources_;
  const uint64_t reciprocal_;  // Multiplying by it divides by the terms' `repeat`.
};

// Fetches the source and the scale of term k, which must arrive before its row can be fetched.
INLINE void PrefetchFactors(const Terms& terms, int64_t k, int64_t scale_bytes) {
  if (terms.sources.data) __builtin_prefetch((terms.sources + k).data);
  if (terms.scales && !terms.scales_rows) __builtin_prefetch(terms.scales + k * scale_bytes);
}

}  // namespace
}  // namespace jax_aclnn
