#include "cpu/repeats.h"

#include <bit>
#include <cstring>

#include "cpu/simd.h"

namespace jax_aclnn {
namespace {

// A hash table has at least this many places for each key, so that few keys meet another id. If
// the task has no more rows than that, each row has a place of its own.
constexpr int64_t kPlacesPerKey = 4;

// Numbers the ids in the order of their first keys, which it lists in `firsts`. Notes in `repeats`
// whether each has more keys, and in `numbered` the number of each key's id. Returns their count.
// Nothing branches on whether an id is new, which would be mispredicted.
template <typename Place, bool kHashes>
int64_t NumberIn(const Segments& segments, int64_t places, uint64_t* firsts, uint64_t* numbered,
                 bool* repeats) {
  const Keys keys = segments.keys;
  const Scratch<Place> storage(places);  // Each has an id's number plus one, or 0.
  Place* const table = storage.get();
  std::fill_n(table, places, 0);
  const int hash_shift = 64 - std::countr_zero<uint64_t>(places);
  const int64_t first_row = segments.first_row;
  int64_t ids = 0;
  for (int64_t i = 0; i < keys.count; ++i) {
    const uint64_t key = firsts[ids] = keys.data[i];
    uint64_t place = keys.id(i) - first_row;
    if constexpr (kHashes) place = place * 0x9e3779b97f4a7c15 >> hash_shift;
    const auto number_at = [&] {
      return int64_t{table[place]} - 1 + (-int64_t{table[place] == 0} & (ids + 1));
    };
    int64_t number = number_at();
    while (kHashes && __builtin_expect((firsts[number] ^ key) >> keys.shift, false)) {
      place = (place + 1) & (places - 1);
      number = number_at();
    }
    table[place] = number + 1;
    numbered[i] = number;
    repeats[number] = number != ids;
    ids += number == ids;
  }
  return ids;
}

template <typename Place>
int64_t NumberIds(const Segments& segments, uint64_t* firsts, uint64_t* numbered, bool* repeats) {
  const int64_t rows = segments.end_row - segments.first_row;
  const int64_t places = std::bit_ceil<uint64_t>(kPlacesPerKey * segments.keys.count + 2);
  if (rows <= 2 * places) return NumberIn<Place, false>(segments, rows, firsts, numbered, repeats);
  return NumberIn<Place, true>(segments, places, firsts, numbered, repeats);
}

}  // namespace

Repeats::Repeats(const Segments& segments, bool all_repeat) : lists_(3 * segments.keys.count) {
  const Keys keys = segments.keys;
  uint64_t *const own = lists_.get(), *const shared = own + keys.count;
  uint64_t* const rest = shared + keys.count;
  const Scratch<bool> repeats(keys.count);
  const int64_t most_ids = std::min(keys.count, segments.end_row - segments.first_row);
  const auto number_ids = most_ids <= UINT16_MAX   ? NumberIds<uint16_t>
                          : most_ids <= UINT32_MAX ? NumberIds<uint32_t>
                                                   : NumberIds<int64_t>;
  const int64_t ids = number_ids(segments, own, rest, repeats.get());
  // For each number: its place, shifted as an id is, and in the lowest bit whether it has one.
  const Scratch<uint64_t> places(ids);
  int64_t count = 0, listed = 0;
  for (int64_t number = 0; number < ids; ++number) {
    const uint64_t key = own[number], is_shared = repeats[number] | all_repeat;
    own[number - count] = shared[count] = key;
    places[number] = static_cast<uint64_t>(count) << keys.shift << 1 | is_shared;
    count += is_shared;
  }
  for (int64_t i = 0; count > 0 && i < keys.count; ++i) {
    const uint64_t place = places[rest[i]];
    rest[listed] = place >> 1 | keys.position(i);
    listed += place & 1;
  }
  singles = {own, ids - count, keys.shift, keys.id_mask};
  repeated = {shared, count, keys.shift, keys.id_mask};
  terms = {rest, listed, keys.shift, UINT64_MAX};
}

void Repeats::AddTerms(char* sums, const Terms& all, int64_t first_column, int64_t columns) const {
  const Dtype dtype = Widened(all.dtype);
  ActiveKernels().add_keyed(
      {.dtype = dtype,
       .table = sums,
       .keys = terms,
       .terms = all,
       .first_column = first_column,
       .columns = columns,
       .is_cached = repeated.count * all.width * SizeOf(dtype) <= kCachedTableBytes});
}

void MergeAndFinish(const Repeats& repeats, RowFinish job) {
  const int64_t row_bytes = job.terms.width * SizeOf(Widened(job.terms.dtype));
  const Scratch<> scratch(2 * (kBatchBytes + row_bytes)), sums(repeats.repeated.count * row_bytes);
  job.scratch = scratch.get();
  if (repeats.repeated.count > 0) {
    std::memset(sums.get(), 0, repeats.repeated.count * row_bytes);
    repeats.AddTerms(sums.get(), job.terms, 0, job.terms.width);
    job.keys = repeats.repeated;
    job.sums = sums.get();
    ActiveKernels().finish_rows(job);
  }
  job.keys = repeats.singles;
  job.sums = nullptr;
  ActiveKernels().finish_rows(job);
}

}  // namespace jax_aclnn
