// embedding_bag, and its derivatives for the table and for the weights.
#include "args/bag.h"

#include <atomic>

#include "cpu/bag_sums.h"
#include "cpu/handlers.h"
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

void Pool(const Workers& workers, const BagArgs& args) {
  const HostBags op(workers, args);
  PrepareResult(op.pooled);
  if (op.mode != BagMode::kSum && op.mode != BagMode::kMean) {
    return ForRuns(workers, op, ActiveKernels().select_from_bags);
  }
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

// For each id, the row that its term goes to, or -1, the bag it comes from, and for a mean its
// share of that bag.
struct Contributions {
  Contributions(const Workers& workers, const HostBags& op)
      : op(op),
        rows(op.lists * op.length),
        bags(op.lists * op.length),
        shares(op.mode == BagMode::kMean ? op.lists * op.length * SizeOf(Widened(op.table.dtype))
                                         : 0) {
    ParallelFor(workers, op.lists * op.bags, GrainOfBags(op, 3 * sizeof(int64_t)),
                [&](int64_t begin, int64_t end) {
                  for (int64_t bag = begin; bag < end; ++bag) Describe(bag);
                });
  }

  void Describe(int64_t bag) {
    const int64_t list = bag / op.bags, within = bag % op.bags;
    const int64_t begin = op.starts.Start(list, within), end = op.starts.Start(list, within + 1);
    int64_t count = 0;
    for (int64_t k = begin; k < end; ++k) {
      const int64_t id = op.ids.ids()[k];
      if (!InRange(id, op.bound)) all_valid.store(false, std::memory_order_relaxed);
      const bool counts = InRange(id, op.bound) && id != op.padding;
      rows[k] = counts ? id : -1;
      bags[k] = bag;
      count += counts;
    }
    if (within == op.bags - 1) std::fill(&rows[end], &rows[(list + 1) * op.length], -1);
    if (!shares.get() || count == 0) return;
    if (op.table.dtype == Dtype::kFloat64) {
      std::fill_n(reinterpret_cast<double*>(shares.get()) + begin, end - begin, 1.0 / count);
    } else {
      std::fill_n(reinterpret_cast<float*>(shares.get()) + begin, end - begin, 1.0f / count);
    }
  }

  const HostBags& op;
  const Scratch<int64_t> rows, bags;
  const Scratch<> shares;
  std::atomic<bool> all_valid = true;
};

}  // namespace

void EmbeddingBag(const HostCall& call) { Pool(call.workers(), BagArgs::OfEmbeddingBag(call)); }

void QuantizedBag(const HostCall& call) { Pool(call.workers(), BagArgs::OfQuantized(call)); }

void EmbeddingBagDots(const HostCall& call) {
  const HostBags op(call.workers(), BagArgs::OfDots(call));
  const Buffer& dots = *op.dots;
  FillZero(call.workers(), dots.data, dots.bytes());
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
  const Contributions contributions(workers, op);
  if (!contributions.all_valid) op.CheckIds();
  AddToRows(workers, {.table = op.table,
                      .initial = op.initial,
                      .to = {.ids = {.data = contributions.rows.get(), .wide = true},
                             .groups = op.groups,
                             .count = op.lists * op.length / op.groups,
                             .bound = op.bound},
                      .terms = {.dtype = op.pooled.dtype,
                                .rows = op.pooled.data,
                                .width = op.width,
                                .sources = {.data = contributions.bags.get(), .wide = true},
                                .scales = op.weights ? op.weights : contributions.shares.get(),
                                .positions = op.positions,
                                .list_length = op.length},
                      .rows_per_group = 0});  // The sources count the bags of all the groups.
}

}  // namespace jax_aclnn::cpu
