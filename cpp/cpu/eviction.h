// Chooses the ids that a full KeyMap takes back.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace jax_aclnn {

// `wanted` ids whose stamps are among the oldest. An id whose stamp is `now` is never chosen, so
// there may be fewer. `hand` is the id at which the search starts, and moves on for the next call.
std::vector<int32_t> LeastRecent(std::span<const uint32_t> stamps, uint32_t now, int64_t wanted,
                                 uint32_t& hand);

}  // namespace jax_aclnn
