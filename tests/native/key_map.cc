// find_keys and insert_keys, on states that are built here from the manual's description.
#include <algorithm>
#include <memory>
#include <unordered_map>

#include "example.h"

namespace jax_aclnn::test {
namespace {

constexpr uint64_t kNoKey = ~uint64_t{0};
constexpr int64_t kEmptySlot = 0xffffffff;

Array KeysAsWords(const std::vector<uint64_t>& keys) {
  Array words(Dtype::kUint32, {std::ssize(keys), 2});
  for (int64_t i = 0; i < words.size(); ++i) words.SetInteger(i, keys[i / 2] >> (i % 2 * 32));
  return words;
}

uint64_t KeyOfWords(const Array& words, int64_t first) {
  return uint64_t(words.Integer(first + 1)) << 32 | words.Integer(first);
}

int64_t HomeSlot(uint64_t key, int64_t slots) {
  for (const uint64_t factor : {0xff51afd7ed558ccd, 0xc4ceb9fe1a85ec53})
    key = (key ^ key >> 33) * factor;
  return static_cast<unsigned __int128>(key ^ key >> 33) * slots >> 64;
}

int64_t IdInSlots(const Array& slots, uint64_t key) {
  for (int64_t at = HomeSlot(key, slots.shape[0]);; at = (at + 1) % slots.shape[0]) {
    const int64_t id = slots.Integer(3 * at + 2);
    if (id == kEmptySlot) return -1;
    if ((KeyOfWords(slots, 3 * at) ^ uint32_t(id * 0x9e3779b1)) == key) return id;
  }
}

// A map, and a batch with old, new, repeated and missing keys.
struct DrawnMap {
  explicit DrawnMap(Draw& draw)
      : capacity(std::max<int64_t>(draw.Size(std::min<int64_t>(draw.scale, 50'000)), 1)),
        size(draw.OneIn(2) ? capacity : draw.Below(capacity)),
        now(draw.Among<uint32_t>({0, 5, 1000})),
        held(capacity, kNoKey),
        batch(draw.Size(std::min<int64_t>(draw.scale, 50'000))),
        slots(Dtype::kUint32, {8 * capacity / 5 + 2, 3}),
        stamps(Dtype::kUint32, {capacity}),
        counters(Dtype::kUint32, {7}) {
    const int shift = draw.Among({0, 10, 32});
    std::fill(slots.bytes.begin(), slots.bytes.end(), -1);
    for (int64_t id = 0; id < size; ++id) {
      const uint64_t key = held[id] = uint64_t(2 * id) << shift;
      int64_t at = HomeSlot(key, slots.shape[0]);
      while (slots.Integer(3 * at + 2) != kEmptySlot) at = (at + 1) % slots.shape[0];
      const uint64_t words[] = {key ^ uint32_t(id * 0x9e3779b1), key >> 32, uint64_t(id)};
      for (int i = 0; i < 3; ++i) slots.SetInteger(3 * at + i, words[i]);
      stamps.SetInteger(id, now - 1 - draw.Below(100));
    }
    const int64_t range = draw.Among<int64_t>({1, 2 * capacity, 50 * capacity});
    for (uint64_t& key : batch) key = draw.OneIn(10) ? kNoKey : (draw.Below(range) + 1) << shift;
    counters.SetInteger(0, size);
    counters.SetInteger(1, now - 1);
    counters.SetInteger(2, draw.Below(capacity));
  }

  int64_t OldId(uint64_t key) const { return key == kNoKey ? -1 : IdInSlots(slots, key); }

  int64_t capacity, size;
  uint32_t now;
  std::vector<uint64_t> held, batch;
  Array slots, stamps, counters;
};

// Which old keys make way is the handler's choice. All else follows from that.
void CheckInsertion(const DrawnMap& map, bool evicts, const Buffers& results) {
  const Array &ids = results[0].second, &fresh = results[1].second, &held = results[2].second,
              &slots = results[3].second, &counters = results[5].second;
  std::unordered_map<uint64_t, int64_t> given;
  std::vector<uint64_t> expected = map.held;
  std::vector<bool> taken(map.capacity);
  int64_t room = map.capacity - (evicts ? 0 : map.size), size = map.size, evicted = 0, refused = 0;
  for (const uint64_t key : map.batch) {
    const int64_t id = map.OldId(key);
    if (given.emplace(key, id).second && id >= 0) taken[id] = true, room -= evicts;
    if (id < 0 && key != kNoKey) given.erase(key);
  }
  for (int64_t i = 0; i < ids.size(); ++i) {
    const int64_t id = ids.Integer(i);
    const bool is_new = given.emplace(map.batch[i], id).second, gets_id = is_new && room-- > 0;
    bool right = given[map.batch[i]] == id && fresh.Integer(i) == (gets_id ? id : -1);
    if (is_new && !gets_id) right &= id == -1, ++refused;
    if (gets_id) {
      right &= size < map.capacity ? id == size++ : (++evicted, id >= 0 && !taken.at(id));
      if (right) taken[id] = true, expected[id] = map.batch[i];
    }
    if (!right) Fail("insert_keys gave a wrong id");
  }
  int64_t filled = 0;
  for (int64_t at = 0; at < slots.shape[0]; ++at) filled += slots.Integer(3 * at + 2) != kEmptySlot;
  bool right = held.bytes == KeysAsWords(expected).bytes && filled == size &&
               counters.Integer(0) == size && counters.Integer(3) == evicted &&
               counters.Integer(5) == refused;
  for (int64_t id = 0; id < size; ++id) right &= IdInSlots(slots, expected[id]) == id;
  if (!right) Fail("insert_keys left a wrong state");
}

}  // namespace

Example FindKeys(Draw& draw) {
  const DrawnMap map(draw);
  Array ids(Dtype::kInt32, {std::ssize(map.batch)});
  std::unordered_map<uint64_t, int64_t> known;
  for (int64_t id = 0; id < map.size; ++id) known[map.held[id]] = id;
  for (int64_t i = 0; i < ids.size(); ++i)
    ids.SetInteger(i, known.contains(map.batch[i]) ? known[map.batch[i]] : -1);
  Example example;
  example.operands = {
      {"keys", KeysAsWords(map.batch)}, {"slots", map.slots}, {"counters", map.counters}};
  example.expected = {{"ids", ids}};
  return example;
}

Example InsertKeys(Draw& draw) {
  const auto map = std::make_shared<DrawnMap>(draw);
  const bool evicts = !draw.OneIn(3);
  const Array ids(Dtype::kInt32, {std::ssize(map->batch)});
  Example example;
  example.operands = {{"keys", KeysAsWords(map->batch)},
                      {"held", KeysAsWords(map->held)},
                      {"slots", map->slots},
                      {"stamps", map->stamps},
                      {"counters", map->counters}};
  example.integers = {{"admit", int64_t{1} << 32}, {"evicts", evicts}, {"lasting", 0}};
  example.expected = {{"ids", ids}, {"fresh", ids}};
  for (const auto& operand : example.operands) {
    if (operand.first == "keys") continue;
    example.expected.push_back(operand);
    example.in_place[operand.first] = operand.first;
  }
  example.normalise = [map, evicts, blank = example.expected,
                       first = std::make_shared<Buffers>()](Buffers& results) {
    CheckInsertion(*map, evicts, results);
    if (first->empty()) *first = results;
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].second.bytes != (*first)[i].second.bytes) Fail("insert_keys did not repeat");
    }
    results = blank;
  };
  return example;
}

}  // namespace jax_aclnn::test
