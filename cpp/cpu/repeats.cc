#include "cpu/repeats.h"

#include <bit>
#include <cstring>

#include "cpu/simd.h"

namespace jax_aclnn {
namespace {

// A hash table has at least this many places for each key, so that few keys meet another id. If
// the task has no more rows than that, each row has a place of its own.
constexpr int64_t kPlacesPerKey = 4;

// Lists the first key of each id in `firsts`, and notes there in `repeats` whether it has more.
// Lists those in `later`, with their id's number in place of the id. Returns how many ids there
// are. Nothing branches on whether an id is new, which would be mispredicted.
template <typename Place, bool kHashes>
int64_t NumberIds(const Segments& segments, int64_t places, uint64_t* firsts, uint64_t* later,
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
      return table[place] - 1 + (-int64_t{table[place] == 0} & (ids + 1));
    };
    int64_t number = number_at();
    while (kHashes && __builtin_expect((firsts[number] ^ key) >> keys.shift, false)) {
      place = (place + 1) & (places - 1);
      number = number_at();
    }
    table[place] = number + 1;
    later[i - ids] = static_cast<uint64_t>(number) << keys.shift | keys.position(i);
    repeats[number] = number != ids;
    ids += number == ids;
  }
  return ids;
}

template <typename Place>
int64_t NumberIds(const Segments& segments, uint64_t* firsts, uint64_t* later, bool* repeats) {
  const int64_t rows = segments.end_row - segments.first_row;
  const int64_t places = std::bit_ceil<uint64_t>(kPlacesPerKey * segments.keys.count + 2);
  if (rows <= 2 * places) return NumberIds<Place, false>(segments, rows, firsts, later, repeats);
  return NumberIds<Place, true>(segments, places, firsts, later, repeats);
}

}  // namespace

Repeats::Repeats(const Segments& segments, bool all_repeat) : lists_(4 * segments.keys.count) {
  const Keys keys = segments.keys;
  uint64_t *const own = lists_.get(), *const shared = own + keys.count;
  uint64_t *const first = shared + keys.count, *const rest = first + keys.count;
  const Scratch<bool> repeats(keys.count);
  const int64_t most_ids = std::min(keys.count, segments.end_row - segments.first_row);
  const int64_t ids = most_ids <= UINT16_MAX
                          ? NumberIds<uint16_t>(segments, own, rest, repeats.get())
                          : NumberIds<int64_t>(segments, own, rest, repeats.get());
  const Scratch<uint64_t> places(ids);
  uint64_t count = 0;
  for (int64_t number = 0; number < ids; ++number) {
    const uint64_t key = own[number];
    own[number - count] = shared[count] = key;
    places[number] = count << keys.shift;
    first[count] = count << keys.shift | (key & ~(UINT64_MAX << keys.shift));
    count += repeats[number] | all_repeat;
  }
  singles = {own, ids - static_cast<int64_t>(count), keys.shift, keys.id_mask};
  repeated = {shared, static_cast<int64_t>(count), keys.shift, keys.id_mask};
  firsts_ = {first, repeated.count, keys.shift, UINT64_MAX};
  later = {rest, keys.count - ids, keys.shift, UINT64_MAX};
  if (singles.count == 0) return;  // Each id's number is then its place.
  const Keys numbered = later;
  for (int64_t i = 0; i < numbered.count; ++i)
    rest[i] = places[numbered.id(i)] | numbered.position(i);
}

void Repeats::AddTerms(char* sums, const Terms& terms, int64_t first_column,
                       int64_t columns) const {
  const Dtype dtype = Widened(terms.dtype);
  for (const Keys& keys : {firsts_, later}) {
    ActiveKernels().add_keyed(
        {.dtype = dtype,
         .table = sums,
         .keys = keys,
         .terms = terms,
         .first_column = first_column,
         .columns = columns,
         .is_cached = repeated.count * terms.width * SizeOf(dtype) <= kCachedTableBytes});
  }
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
