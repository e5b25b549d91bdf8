// Jobs on bags of ids. args/bag.h has the meaning of the operands.
//
// Offsets may be unchecked, so each is clamped to its list before it is used.
#pragma once

#include "core/enums.h"
#include "cuda/kernels/job.h"

namespace jax_aclnn::cuda {

struct Bags : Job {
  Integers ids, offsets;
  int64_t bound, padding;
  int64_t lists, length, bags;  // `lists` counts one group, and the others one list.

  struct Span {
    int64_t list_begin, begin, end;  // Positions in `ids`.
  };

  // `bag` counts from the start of its group.
  INLINE Span SpanOf(int64_t group, int64_t bag) const {
    const int64_t list = group * lists + (offsets ? bag / bags : bag), first = list * length;
    if (!offsets) return {first, first, first + length};
    const int64_t at = list * (bags + 1) + bag % bags;
    return {first, first + Clamp(offsets[at], int64_t{0}, length),
            first + Clamp(offsets[at + 1], int64_t{0}, length)};
  }

  // The bag of a group's k-th id, or -1 if that is in none or is skipped.
  INLINE int64_t BagOf(int64_t group, int64_t k) const {
    if (!Counts(ids[group * lists * length + k])) return -1;
    const int64_t list = k / length;
    if (!offsets) return list;
    const int64_t ends = (group * lists + list) * (bags + 1) + 1, position = k % length;
    int64_t passed = 0;
    for (int64_t high = bags; passed < high;) {
      const int64_t middle = (passed + high) / 2;
      offsets[ends + middle] <= position ? passed = middle + 1 : high = middle;
    }
    return passed < bags ? list * bags + passed : -1;
  }

  INLINE bool Counts(int64_t id) const { return InRange(id, bound) && id != padding; }
};

// Quantized rows. If a chunk's codes fill a word, so do the rows, and they are read in words.
template <int kBits>
class Codes {
 public:
  Codes() = default;
  INLINE Codes(const void* data) : data_(static_cast<const uint8_t*>(data)) {}

  INLINE Lanes Load(int64_t row, int64_t chunks, int64_t chunk) const {
    const uint8_t* const bytes = data_ + row * (chunks * kChunkBytes + kBits);
    const uint8_t* const factors = bytes + chunks * kChunkBytes;
    const uint32_t codes = Word(bytes + chunk * kChunkBytes, kChunkBytes), first = Word(factors, 4);
    const float scale =
        kBits == 8 ? __uint_as_float(first) : Widen(Float16{static_cast<uint16_t>(first)});
    const float bias = kBits == 8 ? __uint_as_float(Word(factors + 4, 4))
                                  : Widen(Float16{static_cast<uint16_t>(first >> 16)});
    Lanes values;
    FOR_LANES(i) values[i] = (codes >> i * kBits & ((1 << kBits) - 1)) * scale + bias;
    return values;
  }

 private:
  static constexpr int kChunkBytes = kLanes * kBits / 8;

  static INLINE uint32_t Word(const uint8_t* bytes, int count) {
    if (kAligned && kChunkBytes == 4) return *reinterpret_cast<const uint32_t*>(bytes);
    uint32_t word = 0;
    UNROLL for (int i = 0; i < count; ++i) word |= uint32_t{bytes[i]} << 8 * i;
    return word;
  }

  const uint8_t* data_ = nullptr;
};

// An item is a bag. With kBits, it reads `codes` in place of `table`.
template <BagMode kMode, int kBits = 0>
struct PoolBags : Bags {
  Codes<kBits> codes;
  Floats table, weights, pooled;
  Integers positions;  // Read by kPick, and written by kArgmax.

  INLINE void Run(int64_t group, int64_t bag, int64_t chunk) const {
    const Span span = SpanOf(group, bag);
    const int64_t out = (group * items + bag) * chunks + chunk;
    if (kMode == BagMode::kPick) return Pick(group, span, chunk, out);
    Lanes result = Splat(0);
    Pack<int32_t> winners;
    FOR_LANES(i) winners[i] = -1;
    int64_t count = 0;
    UNROLL_LOADS for (int64_t k = span.begin; k < span.end; ++k) {
      // A skipped id reads row 0 and drops it, because a branch would hold back the next loads.
      const int64_t id = ids[k];
      const bool counts = Counts(id);
      const int64_t number = group * bound + (counts ? id : 0);
      const Lanes row =
          kBits ? codes.Load(number, chunks, chunk) : table.Load(number * chunks + chunk);
      const float weight = weights ? weights[k] : 1;
      FOR_LANES(i) {
        if (kMode == BagMode::kSum || kMode == BagMode::kMean) {
          result[i] += counts ? weight * row[i] : 0;
        } else if (counts && (count == 0 || Beats(row[i], result[i]))) {
          result[i] = row[i];
          winners[i] = k - span.list_begin;
        }
      }
      count += counts;
    }
    if (kMode == BagMode::kMean && count > 1) FOR_LANES(i) result[i] /= count;
    if (kMode != BagMode::kArgmax) return pooled.Store(out, result);
    FOR_LANES(i) positions.Set(out * kLanes + i, winners[i]);
  }

 private:
  INLINE void Pick(int64_t group, const Span& span, int64_t chunk, int64_t out) const {
    Lanes result;
    FOR_LANES(i) {
      const int64_t k = span.list_begin + positions[out * kLanes + i];
      const int64_t id = span.begin <= k && k < span.end ? ids[k] : -1;
      result[i] = Counts(id) ? table[((group * bound + id) * chunks + chunk) * kLanes + i] : 0;
    }
    pooled.Store(out, result);
  }
};

// An item is a bag, which gets each of its ids' share of a mean.
struct ShareBags : Bags {
  Floats shares;

  INLINE void Run(int64_t group, int64_t bag, int64_t) const {
    const Span span = SpanOf(group, bag);
    int64_t count = 0;
    for (int64_t k = span.begin; k < span.end; ++k) count += Counts(ids[k]);
    shares.Set(group * items + bag, count > 1 ? 1.0f / count : 1);
  }
};

// An item is an id, which becomes a term of the table's gradient: see runs.h.
struct ListTerms : Bags {
  Floats shares, scales;
  Integers keys, sources;

  INLINE void Run(int64_t group, int64_t k, int64_t) const {
    const int64_t bag = BagOf(group, k), at = group * items + k;
    keys.Set(at, bag < 0 ? bound : ids[at]);
    sources.Set(at, bag);
    if (scales) scales.Set(at, bag < 0 ? 0 : shares[group * lists * bags + bag]);
  }
};

// An item is an id, whose one thread takes the whole of its row.
struct DotBags : Bags {
  Floats table, pooled, dots;
  int64_t row_chunks;

  INLINE void Run(int64_t group, int64_t k, int64_t) const {
    const int64_t bag = BagOf(group, k), at = group * items + k;
    if (bag < 0) return dots.Set(at, 0);
    const int64_t row = (group * bound + ids[at]) * row_chunks;
    const int64_t pooled_row = (group * lists * bags + bag) * row_chunks;
    dots.Set(at, SumOfChunks(row_chunks, [&](int64_t chunk) {
               return table.Load(row + chunk) * pooled.Load(pooled_row + chunk);
             }));
  }
};

}  // namespace jax_aclnn::cuda
