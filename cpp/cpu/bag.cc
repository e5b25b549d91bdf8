// embedding_bag, and its derivatives for the table and for the weights.
#include "args/bag.h"

#include <atomic>

#include "cpu/bag_sums.h"
#include "cpu/handlers.h"
#include "cpu/pairs.h"
#include "cpu/row_writes.h"
#include "cpu/simd.h"
#include "host/memory.h"
#include "host/offsets.h"

namespace jax_aclnn::cpu {
namespace {

// Bags are described to the kernel this many at a time, on the stack.
constexpr int64_t kBagsPerRun = 256;

// The operands, with the contents of their ids and offsets.
struct HostBags : BagArgs {
  HostBags(const Workers& workers, const BagArgs& args)
      : BagArgs(args), ids(index), starts(workers, args) {}

  void CheckIds() const { starts.CheckIds(ids); }

  const Index ids;
  const BagOffsets starts;
};

int64_t GrainOfBags(const BagArgs& op, int64_t row_bytes) {
  return GrainFor((op.length / op.bags + 1) * row_bytes);
}

// Calls kernel(run) on runs that cover all the bags. Each thread has its own copy of `kernel`.
template <typename Kernel>
void ForRuns(const Workers& workers, const HostBags& op, const Kernel& kernel) {
  if (op.pooled.size() == 0) return op.CheckIds();
  const Dtype dtype = op.table.dtype;
  const int64_t row_bytes = op.width * SizeOf(dtype), total = op.lists * op.bags;
  const int64_t per_group = total / op.groups;
  std::atomic<bool> all_valid = true;
  const auto run_range = [&](int64_t first, int64_t end) {
    const Scratch<> scratch(op.width * SizeOf(Widened(dtype)));
    BagRun::Bag bags[kBagsPerRun];
    Kernel own = kernel;
    while (first < end) {
      const int64_t count = std::min({kBagsPerRun, end - first, per_group - first % per_group});
      for (int64_t i = 0, list = first / op.bags, bag = first % op.bags; i < count; ++i) {
        bags[i] = {.list_begin = list * op.length,
                   .begin = op.starts.Start(list, bag),
                   .end = op.starts.Start(list, bag + 1)};
        if (++bag == op.bags) bag = 0, ++list;
      }
      const BagRun run = {.dtype = dtype,
                          .bits = op.bits,
                          .mode = op.mode,
                          .table = op.table.data + first / per_group * op.bound * row_bytes,
                          .bound = op.bound,
                          .width = op.width,
                          .padding = op.padding,
                          .ids = op.ids.ids(),
                          .id_count = op.lists * op.length,
                          .bags = bags,
                          .bag_count = count,
                          .pooled = op.pooled.data + first * (op.pooled.bytes() / total),
                          .weights = op.weights,
                          .positions = op.positions ? op.positions + first * op.width : nullptr,
                          .scratch = scratch.get()};
      if (!own(run)) all_valid = false;
      first += count;
    }
  };
  ParallelFor(workers, total, GrainOfBags(op, std::max(row_bytes, kCacheLineBytes)), run_range);
  if (!all_valid) op.CheckIds();
}

// Listing rows this narrow would cost more than their sums. Returns false if it cannot serve.
bool SumEvenBags(const Workers& workers, const HostBags& op) {
  if (op.table.dtype != Dtype::kFloat32 || op.width > 8 ||
      op.table.bytes() > 4 * kCachedTableBytes || op.groups != 1 || op.offsets || op.padding >= 0 ||
      op.ids.ids().wide || op.width == 0 || op.length == 0 || op.length > kListedPairs)
    return false;
  const Kernels& kernels = ActiveKernels();
  const auto* const weights = reinterpret_cast<const float*>(op.weights);
  std::atomic<bool> all_valid = true;
  ParallelFor(workers, op.lists, GrainOfBags(op, 8 + 4 * op.width), [&](int64_t bag, int64_t end) {
    for (int64_t bags; bag < end && all_valid; bag += bags) {
      bags = std::min(kListedPairs / op.length, end - bag);
      const int64_t first = bag * op.length, count = bags * op.length;
      const int32_t* const ids = static_cast<const int32_t*>(op.ids.ids().data) + first;
      if (kernels.count_ids_within(ids, count, 0, op.bound) < count) return void(all_valid = false);
      kernels.sum_even_bags({.table = reinterpret_cast<const float*>(op.table.data),
                             .weights = weights ? weights + first : nullptr,
                             .ids = ids,
                             .width = op.width,
                             .bags = bags,
                             .length = op.length,
                             .divisor = op.mode == BagMode::kMean ? float(op.length) : 1,
                             .pooled = reinterpret_cast<float*>(op.pooled.data) + bag * op.width});
    }
  });
  return all_valid;
}

void Pool(const Workers& workers, const BagArgs& args) {
  const HostBags op(workers, args);
  PrepareResult(op.pooled);
  if (op.mode != BagMode::kSum && op.mode != BagMode::kMean) {
    return ForRuns(workers, op, ActiveKernels().select_from_bags);
  }
  if (SumEvenBags(workers, op)) return;
  const int64_t row_bytes = op.width * op.table.element_bytes();
  const BagInput input = {.ids = op.ids.ids(),
                          .bound = op.bound,
                          .padding = op.padding,
                          .weights = op.weights,
                          .pooling = op.mode == BagMode::kMean ? Pooling::kMean : Pooling::kSum};
  WithReal(op.table.dtype, [&](auto zero) {
    ForRuns(workers, op, [&, sums = BagSums<decltype(zero)>()](const BagRun& run) mutable {
      return sums.Sum(input, {run.bags, run.bags + run.bag_count},
                      {.dtype = run.dtype,
                       .bits = run.bits,
                       .table = run.table,
                       .row_bytes = row_bytes,
                       .is_cached = op.bound * row_bytes <= kCachedTableBytes,
                       .pooled = run.pooled,
                       .pooled_stride_bytes = op.pooled.bytes() / (op.lists * op.bags),
                       .widens = op.pooled.dtype != run.dtype});
    });
  });
}

// Whether some ids are in no bag, because they follow their list's last offset.
bool HasSpareIds(const HostBags& op) {
  for (int64_t list = 0; op.offsets && list < op.lists; ++list) {
    if (op.starts.Start(list, op.bags) < (list + 1) * op.length) return true;
  }
  return false;
}

// Lists only what the operands do not already say: for each id the row that it goes to, or -1, and
// the bag that it comes from, and for each bag of a mean the share of its ids.
template <typename Id, typename Real>
void AddBags(const Workers& workers, const HostBags& op) {
  const int64_t count = op.lists * op.length, per_group = op.lists * op.bags / op.groups;
  const bool is_mean = op.mode == BagMode::kMean, hides_ids = op.padding >= 0 || HasSpareIds(op);
  const bool reads_ids = hides_ids || (is_mean && !op.ids.AllInRange(0, count));
  const Scratch<Id> rows(hides_ids ? count : 0), sources(op.offsets ? count : 0);
  const Scratch<Real> shares(is_mean ? op.lists * op.bags : 0);
  const auto describe = [&, ids = op.ids.ids()](int64_t bag, int64_t end_bag) {
    const int64_t bound = op.bound, padding = op.padding;
    int64_t list = bag / op.bags, within = bag % op.bags, source = bag % per_group;
    for (; bag < end_bag; ++bag) {
      const int64_t begin = op.starts.Start(list, within), end = op.starts.Start(list, within + 1);
      int64_t counted = end - begin;
      for (int64_t k = begin; reads_ids && k < end; ++k) {
        const int64_t id = ids[k];
        const bool counts = InRange(id, bound) & (id != padding);
        if (hides_ids) rows[k] = id | (counts - 1);
        counted -= !counts;
      }
      if (op.offsets) std::fill(sources.get() + begin, sources.get() + end, source);
      if (is_mean) shares[bag] = Real{1} / std::max<int64_t>(counted, 1);
      if (++source == per_group) source = 0;
      if (++within < op.bags) continue;
      within = 0, ++list;
      for (int64_t k = end; k < list * op.length; ++k) rows[k] = -1, sources[k] = 0;
    }
  };
  if (reads_ids || op.offsets) {
    ParallelFor(workers, op.lists * op.bags, GrainOfBags(op, 3 * sizeof(Id)), describe);
  } else if (is_mean) {
    std::fill_n(shares.get(), op.lists, Real{1} / op.length);
  }
  const bool all_added = AddToRows(
      workers, {.table = op.table,
                .initial = op.initial,
                .to = {.ids = hides_ids ? Ids{rows.get(), sizeof(Id) == 8} : op.ids.ids(),
                       .groups = op.groups,
                       .count = count / op.groups,
                       .bound = op.bound},
                .terms = {.dtype = op.pooled.dtype,
                          .rows = op.pooled.data,
                          .width = op.width,
                          .sources = {sources.get(), sizeof(Id) == 8},
                          .scales = is_mean ? reinterpret_cast<char*>(shares.get()) : op.weights,
                          .positions = op.positions,
                          .list_length = op.length,
                          .repeat = op.offsets ? 1 : op.length,
                          .scales_rows = is_mean},
                .rows_per_group = per_group});
  if (!all_added) op.CheckIds();
}

}  // namespace

void EmbeddingBag(const HostCall& call) { Pool(call.workers(), BagArgs::OfEmbeddingBag(call)); }

void QuantizedBag(const HostCall& call) { Pool(call.workers(), BagArgs::OfQuantized(call)); }

void EmbeddingBagDots(const HostCall& call) {
  const HostBags op(call.workers(), BagArgs::OfDots(call));
  const Buffer& dots = *op.dots;
  FillZero(call.workers(), dots.data, dots.bytes());
  const bool is_simple = op.groups == 1 && !op.offsets && op.padding < 0 && op.bound <= INT32_MAX;
  if (is_simple && !IsHalf(op.table.dtype) && op.pooled.size() > 0 && op.length > 0) {
    const RowPairs job = {.dtype = op.table.dtype,
                          .table = op.table.data,
                          .rows = op.pooled.data,
                          .stride = op.width,
                          .columns = op.width,
                          .dots = dots.data};
    const PairIds pairs = {
        .ids = op.ids.ids(), .count = dots.size(), .bound = op.bound, .repeat = op.length};
    if (!ReducePairs(call.workers(), job, pairs)) op.CheckIds();
    return;
  }
  ForRuns(call.workers(), op,
          [&](const BagRun& run) { return ActiveKernels().bag_dots(run, dots.data); });
}

void EmbeddingBagBackward(const HostCall& call) {
  const Workers& workers = call.workers();
  const HostBags op(workers, BagArgs::OfBackward(call));
  if (op.pooled.size() == 0 || op.length == 0 || op.bound == 0) {
    Initialize(workers, op.table, op.initial);
    return op.CheckIds();
  }
  WithReal(op.table.dtype, [&]<typename Real>(Real) {
    const bool fits = std::max(op.bound, op.lists * op.bags) <= INT32_MAX;
    fits ? AddBags<int32_t, Real>(workers, op) : AddBags<int64_t, Real>(workers, op);
  });
}

}  // namespace jax_aclnn::cpu
