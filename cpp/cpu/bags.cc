// embedding_bag, and its derivatives for the table and for the weights.
#include "ops/bags.h"

#include <atomic>

#include "cpu/handlers.h"
#include "cpu/memory.h"
#include "cpu/row_sum.h"
#include "cpu/simd.h"

namespace jax_aclnn::cpu {
namespace {

// Bags are described to the kernel this many at a time, on the stack.
constexpr int64_t kBagsPerRun = 256;

int64_t GrainOfBags(const Bags& op, int64_t row_bytes) {
  return GrainFor((op.length / op.bags + 1) * row_bytes);
}

// Calls kernel(run) on runs that cover all the bags.
template <typename Kernel>
void ForRuns(const Workers& workers, const Bags& op, const Kernel& kernel) {
  if (op.pooled.size() == 0) return op.CheckIds();
  const Dtype dtype = op.table.dtype;
  const int64_t row_bytes = op.width * SizeOf(dtype), total = op.lists * op.bags;
  const int64_t per_group = total / op.groups;
  std::atomic<bool> all_valid = true;
  const auto run_range = [&](int64_t first, int64_t end) {
    const Scratch<> scratch(op.width * SizeOf(Widened(dtype)));
    BagRun::Bag bags[kBagsPerRun];
    while (first < end) {
      const int64_t count = std::min({kBagsPerRun, end - first, per_group - first % per_group});
      for (int64_t i = 0; i < count; ++i) {
        const int64_t list = (first + i) / op.bags, bag = (first + i) % op.bags;
        bags[i] = {list * op.length, op.Offset(list, bag), op.Offset(list, bag + 1)};
      }
      const BagRun run = {dtype,
                          op.mode,
                          op.table.data + first / per_group * op.bound * row_bytes,
                          op.bound,
                          op.width,
                          op.padding,
                          op.index.ids(),
                          op.lists * op.length,
                          bags,
                          count,
                          op.pooled.data + first * op.width * op.pooled.element_bytes(),
                          op.weights,
                          op.positions ? op.positions + first * op.width : nullptr,
                          scratch.get()};
      if (!kernel(run)) all_valid = false;
      first += count;
    }
  };
  ParallelFor(workers, total, GrainOfBags(op, std::max(row_bytes, kCacheLineBytes)), run_range);
  if (!all_valid) op.CheckIds();
}

// For each id, the row that its term goes to, or -1, the bag it comes from, and for a mean its
// share of that bag.
struct Contributions {
  Contributions(const Workers& workers, const Bags& op)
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
    const int64_t begin = op.Offset(list, within), end = op.Offset(list, within + 1);
    int64_t count = 0;
    for (int64_t k = begin; k < end; ++k) {
      const int64_t id = op.index.ids()[k];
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

  const Bags& op;
  const Scratch<int64_t> rows, bags;
  const Scratch<> shares;
  std::atomic<bool> all_valid = true;
};

}  // namespace

void EmbeddingBag(const Call& call) {
  Bags op(call, call.Operand(0), call.Result());
  op.ReadFactors(call);
  PrepareResult(op.pooled);
  ForRuns(call.workers(), op, ActiveKernels().pool);
}

void EmbeddingBagDots(const Call& call) {
  const Bags op(call, call.Operand(0), call.Operand(3));
  const Buffer dots = call.Result();
  Require(op.pooled.dtype == op.table.dtype && dots.dtype == Widened(op.table.dtype) &&
              SameShape(dots, op.index.buffer()),
          "pooled rows of the table's dtype, and a widened result for each id");
  FillZero(call.workers(), dots.data, dots.bytes());
  ForRuns(call.workers(), op,
          [&](const BagRun& run) { return ActiveKernels().bag_dots(run, dots.data); });
}

void EmbeddingBagBackward(const Call& call) {
  Bags op(call, call.Result(), call.Operand(0));
  op.ReadFactors(call);
  Require(op.mode != BagMode::kMax && op.mode != BagMode::kArgmax, "a linear mode");
  FillZero(call.workers(), op.table.data, op.table.bytes());
  if (op.pooled.size() == 0 || op.length == 0) return op.CheckIds();

  const Contributions contributions(call.workers(), op);
  if (!contributions.all_valid) op.CheckIds();
  const Dtype dtype = op.table.dtype;
  const int64_t row_bytes = op.width * SizeOf(dtype), count = op.lists * op.length / op.groups;
  const char* const scales = op.weights ? op.weights : contributions.shares.get();
  const auto add_group = [&](const Workers& workers, int64_t group) {
    const int64_t first = group * count;
    const Terms terms = {dtype,
                         op.pooled.data,
                         op.width,
                         Ids{&contributions.bags[first], true},
                         scales ? scales + first * SizeOf(Widened(dtype)) : nullptr,
                         op.positions,
                         op.length};
    return AddToRows(workers, {dtype, op.table.data + group * op.bound * row_bytes, op.bound,
                               Ids{&contributions.rows[first], true}, count, terms});
  };
  AllGroups(call.workers(), op.groups, 2 * count * row_bytes, add_group);
}

}  // namespace jax_aclnn::cpu
