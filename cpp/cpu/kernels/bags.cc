// The kernels on bags, other than their sums.
#include "cpu/kernels/caches.h"
#include "cpu/kernels/quantized.h"

namespace jax_aclnn {
namespace {

// Reads the rows of one bag after another, fetching ahead across their boundaries.
template <typename T>
class BagReader {
 public:
  INLINE explicit BagReader(const BagRun& run)
      : table_(reinterpret_cast<const T*>(run.table)),
        ids_(run.ids),
        bound_(run.bound),
        width_(run.width),
        padding_(run.padding),
        last_id_(run.id_count - 1),
        prefetch_(table_, width_ * sizeof(T), width_ * sizeof(T)),
        ahead_(prefetch_.distance()) {}

  // False for an id that is skipped.
  INLINE bool Counts(int64_t k) {
    if (__builtin_expect(InRange(ids_[k], bound_), true)) return ids_[k] != padding_;
    return all_valid_ = false;
  }

  INLINE const T* RowAt(int64_t k) const { return table_ + ids_[k] * width_; }

  // Calls body(k, row, rows before it) for each row of the bag.
  template <typename Body>
  INLINE void ForRows(const BagRun::Bag bag, const Body& body) {
    for (int64_t k = bag.begin, count = 0; k < bag.end; ++k) {
      prefetch_(ids_[Min(k + ahead_, last_id_)]);
      if (__builtin_expect(Counts(k), true)) body(k, Opaque(RowAt(k)), count++);
    }
  }

  INLINE bool all_valid() const { return all_valid_; }

 private:
  const T* const table_;
  const Ids ids_;
  const int64_t bound_, width_, padding_, last_id_;
  const RowPrefetcher prefetch_;
  const int64_t ahead_;
  bool all_valid_ = true;
};

template <typename T>
bool MaxOfBags(const BagRun run) {
  const int64_t width = run.width;
  BagReader<T> reader(run);
  Wide<T>* const best = reinterpret_cast<Wide<T>*>(run.scratch);
  for (int64_t b = 0; b < run.bag_count; ++b) {
    Clear(best, width);
    reader.ForRows(run.bags[b], [&](int64_t, const T* row, int64_t before) INLINE_LAMBDA {
      if (before == 0) return Convert(best, row, width);
      ForLanes<Wide<T>>(width, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        const auto challenger = Load(lanes, row + i), holder = Load(lanes, best + i);
        Store(best + i, Beats(challenger, holder) ? challenger : holder);
      });
    });
    Convert(reinterpret_cast<T*>(run.pooled) + b * width, best, width);
  }
  return reader.all_valid();
}

template <typename T>
bool ArgmaxOfBags(const BagRun run) {
  const int64_t width = run.width;
  BagReader<T> reader(run);
  Wide<T>* __restrict const best = reinterpret_cast<Wide<T>*>(run.scratch);
  for (int64_t b = 0; b < run.bag_count; ++b) {
    int32_t* __restrict const positions = reinterpret_cast<int32_t*>(run.pooled) + b * width;
    for (int64_t i = 0; i < width; ++i) positions[i] = -1;
    reader.ForRows(run.bags[b], [&](int64_t k, const T* row, int64_t before) INLINE_LAMBDA {
      const int32_t position = k - run.bags[b].list_begin;
      for (int64_t i = 0; i < width; ++i) {
        const Wide<T> challenger = Load(row + i), holder = before == 0 ? challenger : best[i];
        const bool wins = (before == 0) | Beats(challenger, holder);
        best[i] = wins ? challenger : holder;
        positions[i] = wins ? position : positions[i];
      }
    });
  }
  return reader.all_valid();
}

template <typename T>
bool PickFromBags(const BagRun run) {
  BagReader<T> reader(run);
  for (int64_t b = 0; b < run.bag_count; ++b) {
    const BagRun::Bag bag = run.bags[b];
    T* const pooled = reinterpret_cast<T*>(run.pooled) + b * run.width;
    for (int64_t i = 0; i < run.width; ++i) {
      const int64_t k = bag.list_begin + run.positions[b * run.width + i];
      pooled[i] = bag.begin <= k && k < bag.end && reader.Counts(k) ? reader.RowAt(k)[i] : T{};
    }
  }
  return reader.all_valid();
}

template <int kBits>
bool MaxOfCodes(const BagRun run) {
  using Format = Quantized<kBits>;
  BagReader<uint8_t> reader(run);
  const int64_t code_bytes = run.width - Format::kFactorBytes,
                width = code_bytes * Format::kPerByte;
  for (int64_t b = 0; b < run.bag_count; ++b) {
    float* __restrict const best = reinterpret_cast<float*>(run.pooled) + b * width;
    Clear(best, width);
    reader.ForRows(run.bags[b], [&](int64_t, const uint8_t* row, int64_t before) INLINE_LAMBDA {
      const auto [scale, bias] = Format::FactorsAt(row + code_bytes);
      for (int64_t i = 0; i < code_bytes; ++i) {
        for (int part = 0; part < Format::kPerByte; ++part) {
          const float value = (row[i] >> part * kBits & ((1 << kBits) - 1)) * scale + bias;
          float& cell = best[i * Format::kPerByte + part];
          cell = ((before == 0) | Beats(value, cell)) ? value : cell;
        }
      }
    });
  }
  return reader.all_valid();
}

bool SelectFromBags(const BagRun& run) {
  if (run.bits) return run.bits == 8 ? MaxOfCodes<8>(run) : MaxOfCodes<4>(run);
  return WithFloat(run.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    if (run.mode == BagMode::kMax) return MaxOfBags<T>(run);
    return run.mode == BagMode::kArgmax ? ArgmaxOfBags<T>(run) : PickFromBags<T>(run);
  });
}

template <typename T>
bool DotsOfBags(const BagRun run, Wide<T>* dots) {
  BagReader<T> reader(run);
  for (int64_t b = 0; b < run.bag_count; ++b) {
    const T* const pooled = reinterpret_cast<const T*>(run.pooled) + b * run.width;
    reader.ForRows(run.bags[b], [&](int64_t k, const T* row, int64_t)
                                    INLINE_LAMBDA { dots[k] = Dot(row, pooled, run.width); });
  }
  return reader.all_valid();
}

bool BagDots(const BagRun& run, char* dots) {
  return WithFloat(run.dtype, [&](auto tag) {
    using T = TYPE_OF(tag);
    return DotsOfBags<T>(run, reinterpret_cast<Wide<T>*>(dots));
  });
}

}  // namespace

void KERNEL_LEVEL::ListBags(Kernels& kernels) {
  kernels.select_from_bags = SelectFromBags;
  kernels.bag_dots = BagDots;
}

}  // namespace jax_aclnn
