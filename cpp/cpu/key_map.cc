// find_keys and insert_keys. Threads look for the keys, and one thread then hands out new ids in
// order. So the ids do not depend on the number of threads.
#include "args/key_map.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/eviction.h"
#include "cpu/handlers.h"
#include "cpu/key_slots.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

constexpr int64_t kKeysAhead = 48, kKeysPerTask = 4096;

// The seven words of "counters". The totals have their low word first.
struct [[gnu::packed]] KeyCounters {
  uint32_t size, clock, hand;
  uint64_t evicted, refused;
};

KeyCounters CountersOf(const FindKeysArgs& op) {
  KeyCounters counters;
  std::memcpy(&counters, op.counters.data, sizeof(counters));
  if (counters.size > std::min<int64_t>(op.slots.dims[0], INT32_MAX)) ThrowDamagedKeyMap();
  return counters;
}

uint64_t KeyAt(const char* keys, int64_t i) {
  uint64_t key;
  std::memcpy(&key, keys + i * sizeof(key), sizeof(key));
  return key;
}

// Calls fetch(i) well before visit(i), for each i in [begin, end).
template <typename Fetch, typename Visit>
void ForFetched(int64_t begin, int64_t end, const Fetch fetch, const Visit visit) {
  for (int64_t i = begin; i < std::min(begin + kKeysAhead, end); ++i) fetch(i);
  for (int64_t i = begin; i < end; ++i) {
    if (i + kKeysAhead < end) fetch(i + kKeysAhead);
    visit(i);
  }
}

void FindRange(const FindKeysArgs& op, uint32_t size, int64_t begin, int64_t end) {
  const KeySlots slots(op.slots);
  const char* const keys = op.keys.data;
  int32_t* const ids = reinterpret_cast<int32_t*>(op.ids.data);
  const auto find = [=](int64_t i) {
    const uint64_t key = KeyAt(keys, i);
    const uint32_t id = key == kMissingKey ? KeySlots::kNoId : slots.Find(key);
    if (id + 1 > size) ThrowDamagedKeyMap();
    ids[i] = id;
  };
  ForFetched(begin, end, [=](int64_t i) { slots.Prefetch(KeyAt(keys, i)); }, find);
}

class KeyInsertion {
 public:
  explicit KeyInsertion(const InsertKeysArgs& op)
      : op_(op),
        slots_(op.slots),
        counters_(CountersOf(op)),
        ids_(reinterpret_cast<int32_t*>(op.ids.data)),
        fresh_(reinterpret_cast<int32_t*>(op.fresh.data)),
        stamps_(reinterpret_cast<uint32_t*>(op.stamps.data)) {
    if (counters_.size > op.capacity || counters_.hand >= op.capacity) ThrowDamagedKeyMap();
  }

  void Run(const Workers& workers) {
    ++counters_.clock;
    ParallelFor(workers, op_.ids.size(), kKeysPerTask, [&](int64_t begin, int64_t end) {
      FindRange(op_, counters_.size, begin, end);
      if (op_.evicts) StampFound(begin, end);
      std::fill(fresh_ + begin, fresh_ + end, -1);
    });
    const std::vector<Miss> misses = Misses();
    HandOutIds(Admitted(misses));
    for (const Miss& miss : misses) ids_[miss.position] = fresh_[miss.first];
    std::memcpy(op_.counters.data, &counters_, sizeof(counters_));
  }

 private:
  // One sight of a key that the map does not hold.
  struct Miss {
    int32_t position;  // This is where the sight lies in the batch.
    int32_t first;     // This is the position of the same key's first sight.
    bool admitted;     // A key's first sight has this set if any of its sights was lucky.
  };

  uint64_t Key(int64_t position) const { return KeyAt(op_.keys.data, position); }

  // Threads may write one stamp at once. Reading first keeps a hot key's line in all their caches.
  void StampFound(int64_t begin, int64_t end) const {
    const auto fetch = [ids = ids_, stamps = stamps_](int64_t i) {
      FetchSoon(stamps + std::max(ids[i], 0));
    };
    ForFetched(begin, end, fetch, [ids = ids_, stamps = stamps_, now = counters_.clock](int64_t i) {
      if (ids[i] >= 0 && __atomic_load_n(stamps + ids[i], __ATOMIC_RELAXED) != now)
        __atomic_store_n(stamps + ids[i], now, __ATOMIC_RELAXED);
    });
  }

  bool IsLucky(int64_t position) const {
    const uint64_t sight = uint64_t{counters_.clock} << 32 | position;
    return static_cast<int64_t>(MixBits(MixBits(Key(position)) + sight) >> 32) < op_.admit;
  }

  std::vector<Miss> Misses() const {
    const int64_t total = op_.ids.size(), count = std::count(ids_, ids_ + total, -1);
    const Scratch<int32_t> positions(count + 1);
    for (int64_t i = 0, n = 0; i < total; ++i) positions[n] = i, n += ids_[i] < 0;
    // A small hash table of the first misses finds the repeats.
    std::vector<int32_t> firsts(std::bit_ceil<uint64_t>(3 * count), -1);
    std::vector<Miss> misses;
    misses.reserve(count);
    for (const int32_t position : std::span(positions.get(), count)) {
      if (Key(position) == kMissingKey) continue;
      uint64_t at = MixBits(Key(position)) & (firsts.size() - 1);
      while (firsts[at] >= 0 && Key(misses[firsts[at]].position) != Key(position))
        at = (at + 1) & (firsts.size() - 1);
      if (firsts[at] < 0) firsts[at] = misses.size();
      Miss& own = misses.emplace_back(Miss{position, position, false});
      Miss& first = misses[firsts[at]];
      own.first = first.position;
      first.admitted |= IsLucky(position);
    }
    return misses;
  }

  // The first position of each key that gets in.
  static std::vector<int32_t> Admitted(const std::vector<Miss>& misses) {
    std::vector<int32_t> positions;
    for (const Miss& miss : misses) {
      if (miss.admitted) positions.push_back(miss.position);
    }
    return positions;
  }

  void HandOutIds(const std::vector<int32_t>& positions) {
    std::vector<int32_t> ids;
    while (ids.size() < positions.size() && counters_.size < op_.capacity) {
      if (KeyAt(op_.held.data, counters_.size) != kMissingKey) ThrowDamagedKeyMap();
      stamps_[counters_.size] = counters_.clock;
      ids.push_back(counters_.size++);
    }
    if (op_.evicts && ids.size() < positions.size()) {
      const std::vector<int32_t> freed = Evict(positions.size() - ids.size());
      ids.insert(ids.end(), freed.begin(), freed.end());
    }
    counters_.refused += positions.size() - ids.size();
    const auto add = [&](int64_t i) {
      const uint64_t key = Key(positions[i]);
      slots_.Add(key, ids[i]);
      std::memcpy(op_.held.data + ids[i] * sizeof(key), &key, sizeof(key));
      stamps_[ids[i]] = counters_.clock;
      fresh_[positions[i]] = ids[i];
    };
    ForFetched(0, ids.size(), [&](int64_t i) { slots_.Prefetch(Key(positions[i])); }, add);
  }

  std::vector<int32_t> Evict(int64_t wanted) {
    uint32_t hand = counters_.hand;
    const std::vector<int32_t> ids =
        LeastRecent({stamps_, stamps_ + op_.capacity}, counters_.clock, wanted, hand);
    counters_.hand = hand;
    counters_.evicted += ids.size();
    std::vector<uint64_t> keys(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) keys[i] = KeyAt(op_.held.data, ids[i]);
    ForFetched(
        0, ids.size(), [&](int64_t i) { slots_.Prefetch(keys[i]); },
        [&](int64_t i) { slots_.Remove(keys[i], ids[i]); });
    return ids;
  }

  const InsertKeysArgs& op_;
  const KeySlots slots_;
  KeyCounters counters_;
  int32_t* const ids_;
  int32_t* const fresh_;
  uint32_t* const stamps_;
};

}  // namespace

void FindKeys(const HostCall& call) {
  const FindKeysArgs op(call);
  const uint32_t size = CountersOf(op).size;
  ParallelFor(call.workers(), op.ids.size(), kKeysPerTask,
              [&](int64_t begin, int64_t end) { FindRange(op, size, begin, end); });
}

void InsertKeys(const HostCall& call) {
  const InsertKeysArgs op(call);
  for (const char* name : {"held", "slots", "stamps", "counters"}) {
    Initialize(call.workers(), call.Result(name), call.Operand(name));
    if (call.Integer("lasting")) MoveToHugePages(call.Result(name));
  }
  KeyInsertion(op).Run(call.workers());
}

}  // namespace jax_aclnn::cpu
