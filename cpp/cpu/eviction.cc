#include "cpu/eviction.h"

#include <algorithm>
#include <functional>

#include "cpu/key_slots.h"

namespace jax_aclnn {
namespace {

// Any id in the oldest sixteenth counts as old. A sample shows what age that takes.
constexpr int64_t kOldShare = 16, kSampledStamps = 512;

// Reads about kOldShare stamps in a row for each id that it takes, whatever the capacity.
std::vector<int32_t> SweepForOld(std::span<const uint32_t> stamps, uint32_t now, size_t wanted,
                                 uint32_t& hand) {
  uint32_t ages[kSampledStamps];
  for (int64_t i = 0; i < kSampledStamps; ++i) {
    ages[i] = now - stamps[ScaleHash(MixBits(uint64_t{now} << 32 | i), stamps.size())];
  }
  uint32_t* const cut = ages + kSampledStamps / kOldShare;
  std::nth_element(ages, cut, std::end(ages), std::greater());
  const uint32_t old = std::max(*cut, 1u);
  std::vector<int32_t> ids(wanted);
  size_t found = 0, id = hand;
  for (size_t seen = 0; seen < stamps.size() && found < wanted; ++seen) {
    ids[found] = id;
    found += now - stamps[id] >= old;
    if (++id == stamps.size()) id = 0;
  }
  hand = id;
  ids.resize(found);
  return ids;
}

// Reads every stamp. Of equal ones, the lower id goes first.
std::vector<int32_t> ExactlyOldest(std::span<const uint32_t> stamps, uint32_t now, size_t wanted) {
  std::vector<uint64_t> ranks;
  for (size_t id = 0; id < stamps.size(); ++id) {
    if (stamps[id] != now) ranks.push_back(uint64_t{stamps[id] - now} << 32 | id);
  }
  wanted = std::min(wanted, ranks.size());
  std::nth_element(ranks.begin(), ranks.begin() + wanted, ranks.end());
  std::vector<int32_t> ids(ranks.begin(), ranks.begin() + wanted);
  std::sort(ids.begin(), ids.end());
  return ids;
}

}  // namespace

std::vector<int32_t> LeastRecent(std::span<const uint32_t> stamps, uint32_t now, int64_t wanted,
                                 uint32_t& hand) {
  if (std::ssize(stamps) > std::max(kSampledStamps, 2 * kOldShare * wanted)) {
    std::vector<int32_t> ids = SweepForOld(stamps, now, wanted, hand);
    if (std::ssize(ids) == wanted) return ids;
  }
  return ExactlyOldest(stamps, now, wanted);
}

}  // namespace jax_aclnn
