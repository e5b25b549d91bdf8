// The hash table of a KeyMap, with linear probing. Its layout is a stored format: see docs/keys.md.
//
// The words come from a user's checkpoint, so no id in them is trusted and every loop is bounded.
#pragma once

#include <cstring>

#include "core/buffer.h"

namespace jax_aclnn {

constexpr uint64_t kMissingKey = ~uint64_t{0};

inline void FetchSoon(const void* address) {
  __builtin_prefetch(address, /*for writing=*/0, /*locality=*/2);
  asm volatile("");  // GCC drops the call of a function that only prefetches.
}

// MurmurHash3's finaliser. Each bit of the key changes each bit of the result.
constexpr uint64_t MixBits(uint64_t bits) {
  bits = (bits ^ bits >> 33) * 0xff51afd7ed558ccd;
  bits = (bits ^ bits >> 33) * 0xc4ceb9fe1a85ec53;
  return bits ^ bits >> 33;
}

// Maps a hash evenly onto [0, bound).
constexpr int64_t ScaleHash(uint64_t hash, int64_t bound) {
  return static_cast<unsigned __int128>(hash) * static_cast<uint64_t>(bound) >> 64;
}

[[noreturn]] inline void ThrowDamagedKeyMap() {
  throw std::invalid_argument("the state is damaged, or was not made by KeyMap.init");
}

class KeySlots {
 public:
  explicit KeySlots(const Buffer& slots)
      : slots_(reinterpret_cast<Slot*>(slots.data)), count_(slots.dims[0]) {}

  // Fetches the first few slots that a search for `key` will read.
  void Prefetch(uint64_t key) const {
    const uintptr_t home = reinterpret_cast<uintptr_t>(slots_ + Home(key));
    FetchSoon(reinterpret_cast<void*>(home));
    FetchSoon(reinterpret_cast<void*>(home + 4 * sizeof(Slot) - 1));
  }

  // Returns the key's id, or kNoId if the key is absent.
  uint32_t Find(uint64_t key) const { return slots_[Seek(key)].id; }

  void Add(uint64_t key, uint32_t id) const {
    slots_[Seek(key)] = {static_cast<uint32_t>(key) ^ id * kSpread,
                         static_cast<uint32_t>(key >> 32), id};
  }

  // Later keys move back into the gap. With no tombstones, a full map never slows down.
  void Remove(uint64_t key, uint32_t id) const {
    int64_t gap = Seek(key);
    if (slots_[gap].id != id) ThrowDamagedKeyMap();
    for (int64_t at = Next(gap), probes = 0; slots_[at].id != kNoId; at = Next(at)) {
      if (++probes >= count_) ThrowDamagedKeyMap();
      if (Distance(Home(slots_[at].key()), at) < Distance(gap, at)) continue;
      slots_[gap] = slots_[at];
      gap = at;
    }
    slots_[gap] = {kNoId, kNoId, kNoId};
  }

  static constexpr uint32_t kNoId = ~uint32_t{0};

 private:
  // The low word is mixed with the id, so a damaged id makes a miss and not a wrong answer.
  static constexpr uint32_t kSpread = 0x9e3779b1;
  struct Slot {
    uint64_t key() const { return uint64_t{high} << 32 | (low ^ id * kSpread); }
    uint32_t low, high, id;
  };

  int64_t Home(uint64_t key) const { return ScaleHash(MixBits(key), count_); }
  int64_t Next(int64_t at) const { return at + 1 == count_ ? 0 : at + 1; }
  int64_t Distance(int64_t from, int64_t to) const { return to - from + (to < from ? count_ : 0); }

  // Returns the slot that holds `key`, or the empty one where it belongs. Keys that were chosen to
  // collide can make a run of any length, so only a table with no empty slot counts as damaged.
  int64_t Seek(uint64_t key) const {
    int64_t at = Home(key);
    for (int64_t probes = 0; probes < count_; ++probes, at = Next(at)) {
      if (slots_[at].key() == key || slots_[at].id == kNoId) return at;
    }
    ThrowDamagedKeyMap();
  }

  Slot* slots_;
  int64_t count_;
};

}  // namespace jax_aclnn
