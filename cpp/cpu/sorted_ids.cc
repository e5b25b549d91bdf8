#include "cpu/sorted_ids.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace jax_aclnn {
namespace {

// The write positions of one pass, a cache line each, should fit the second-level cache.
constexpr int kMostDigitBits = 11;
// A pass has two barriers, which a thread must have this many keys to be worth.
constexpr int64_t kKeysPerThread = 16 << 10;
// Below this, clearing and summing the histograms costs more than comparing.
constexpr int64_t kFewestKeysForRadix = 128;

int BitWidth(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

// Moves `from` to `to` in order of one digit. Each thread has its own range of keys.
void SortByDigit(const Workers& workers, const uint64_t* from, uint64_t* to, int64_t count,
                 int shift, int bits) {
  const int64_t parts = std::clamp<int64_t>(count / kKeysPerThread, 1, workers.threads());
  const int64_t bins = int64_t{1} << bits;
  std::vector<int64_t> slots(parts * bins);
  const auto for_each_key = [&](const auto& visit) {
    ParallelForEach(workers, parts, [&](int64_t part) {
      int64_t* const own = slots.data() + part * bins;
      const uint64_t* const end = from + count * (part + 1) / parts;
      const uint64_t mask = bins - 1;
      const int low_bit = shift;
      for (const uint64_t* key = from + count * part / parts; key != end; ++key) {
        visit(*key, own[*key >> low_bit & mask]);
      }
    });
  };
  for_each_key([](uint64_t, int64_t& tally) { ++tally; });
  int64_t next = 0;
  for (int64_t bin = 0; bin < bins; ++bin) {
    for (int64_t part = 0; part < parts; ++part) {
      next += std::exchange(slots[part * bins + bin], next);
    }
  }
  for_each_key([to](uint64_t key, int64_t& slot) { to[slot++] = key; });
}

}  // namespace

int SortedIds::PassesFor(int64_t bound) { return CeilDiv(BitWidth(bound), kMostDigitBits); }

SortedIds::SortedIds(const Workers& workers, Ids ids, int64_t count, int64_t bound)
    : keys_(count), shift_(BitWidth(count)), size_(count) {
  const int id_bits = BitWidth(bound);
  Require(id_bits + shift_ <= 64, "an id and its position to fit 64 bits together");

  // Bad ids become `bound`, and so sort last.
  std::atomic<bool> sorted = true;
  ParallelFor(workers, count, kKeysPerThread, [&](int64_t begin, int64_t end) {
    ids.Visit([&, keys = keys_.get(), shift = shift_, bound](const auto* typed) {
      const auto id_at = [=](int64_t k) { return std::min<uint64_t>(int64_t{typed[k]}, bound); };
      uint64_t previous = begin > 0 ? id_at(begin - 1) : 0;
      bool ascending = true;
      for (int64_t k = begin; k < end; ++k) {
        const uint64_t id = id_at(k);
        ascending &= std::exchange(previous, id) <= id;
        keys[k] = id << shift | k;
      }
      if (!ascending) sorted = false;
    });
  });

  if (!sorted && count < kFewestKeysForRadix) {
    std::sort(keys_.get(), keys_.get() + count);
  } else if (!sorted) {
    Scratch<uint64_t> spare(count);
    const int digit_bits = CeilDiv(id_bits, PassesFor(bound));
    for (int bit = 0; bit < id_bits; bit += digit_bits) {
      SortByDigit(workers, keys_.get(), spare.get(), count, shift_ + bit, digit_bits);
      std::swap(keys_, spare);
    }
  }
  size_ = FirstAtLeast(bound);
}

int64_t SortedIds::FirstAtLeast(int64_t id) const {
  const uint64_t key = static_cast<uint64_t>(id) << shift_;
  return std::lower_bound(keys_.get(), keys_.get() + size_, key) - keys_.get();
}

std::vector<int64_t> SortedIds::Cuts(int64_t target) const {
  std::vector<int64_t> cuts = {0};
  while (cuts.back() + target < size_) {
    const int64_t straddling = id(cuts.back() + target), first = FirstAtLeast(straddling);
    cuts.push_back(first > cuts.back() ? first : FirstAtLeast(straddling + 1));
  }
  if (cuts.back() < size_) cuts.push_back(size_);
  return cuts;
}

}  // namespace jax_aclnn
