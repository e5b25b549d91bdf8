// Sparse gradients: adding one to a table, and turning one into an optimizer's step.
#include <algorithm>
#include <numeric>

#include "cpu/handlers.h"
#include "cpu/memory.h"
#include "cpu/row_sum.h"
#include "cpu/simd.h"
#include "cpu/sorted_ids.h"
#include "ops/index.h"

namespace jax_aclnn::cpu {
namespace {

// Operands 1 to 4, checked.
struct Gradient {
  explicit Gradient(const Call& call) : index(call.Operand(1)), ids(IdsOf(index)) {
    const Buffer rows = call.Operand(2);
    Require(index.rank == 1 && rows.rank == 2 && IsFloat(rows.dtype), "ids and rows of floats");
    count = index.size();
    terms = {rows.dtype, rows.data, rows.dims[1]};
    if (const auto sources = call.OptionalOperand(3)) {
      Require(SameShape(*sources, index), "a source for each id");
      terms.sources = IdsOf(*sources);
      const bool in_range = terms.sources.Visit([&](const auto* typed) {
        if (count == 0) return true;
        auto least = typed[0], most = typed[0];
        for (int64_t k = 0; k < count; ++k) {
          least = std::min(least, typed[k]);
          most = std::max(most, typed[k]);
        }
        return least >= 0 && most < rows.dims[0];
      });
      Require(in_range, "sources that name rows");
    } else {
      Require(rows.dims[0] == count, "a row for each id");
    }
    if (const auto scales = call.OptionalOperand(4)) {
      Require(SameShape(*scales, index) && scales->dtype == Widened(rows.dtype),
              "a widened scale for each id");
      terms.scales = scales->data;
    }
  }

  Buffer index;
  Ids ids;
  int64_t count;
  Terms terms;
};

Rule RuleOf(const Call& call) {
  const std::string_view name = call.Text("rule");
  if (name == "merge") return Rule::kMerge;
  if (name == "adagrad") return Rule::kAdagrad;
  if (name == "rowwise_adagrad") return Rule::kRowwiseAdagrad;
  Require(name == "adam", "a known rule");
  return Rule::kAdam;
}

void WriteId(const Buffer& buffer, int64_t position, int64_t id) {
  if (buffer.element_bytes() == 8) {
    reinterpret_cast<int64_t*>(buffer.data)[position] = id;
  } else {
    reinterpret_cast<int32_t*>(buffer.data)[position] = id;
  }
}

// One optimizer step. Each piece of the sorted ids is a task.
class Step {
 public:
  explicit Step(const Call& call)
      : workers_(call.workers()),
        gradient_(call),
        rule_(RuleOf(call)),
        factored_(rule_ == Rule::kRowwiseAdagrad),
        real_(Widened(gradient_.terms.dtype)),
        bound_(call.Integer("bound")),
        step_width_(factored_ ? 1 : gradient_.terms.width),
        settings_(call.Operand(0)),
        ids_(call.Result(0)),
        steps_(call.Result(1)),
        sources_(factored_ ? call.Result(2) : ids_) {
    Require(bound_ >= 0 && gradient_.terms.width > 0, "a table with columns");
    Require(settings_.dtype == real_ && settings_.size() == 4, "four widened settings");
    Require(SameType(ids_, gradient_.index) && SameType(sources_, ids_), "ids like the gradient's");
    Require(HasRows(steps_, gradient_.count), "a widened step for each id");
    const int states = rule_ == Rule::kMerge ? 0 : rule_ == Rule::kAdam ? 2 : 1;
    for (int i = 0; i < states; ++i) {
      const Buffer before = call.Operand(5 + i), after = call.Result(2 + factored_ + i);
      Require(SameType(before, after) && HasRows(after, bound_), "widened state for each row");
      Initialize(workers_, after, before);
      states_[i] = after.data;
    }
  }

  void Run() const {
    const SortedIds sorted(workers_, gradient_.ids, gradient_.count, bound_);
    const int64_t grain = GrainFor(3 * gradient_.terms.width * SizeOf(real_));
    const auto cuts = sorted.Cuts(std::max(grain, sorted.size() / (16 * workers_.threads())));
    const int64_t pieces = cuts.size() - 1;
    PrepareResult(steps_);

    std::vector<int64_t> slots = cuts;  // Where each piece's results start.
    if (!factored_) {
      ParallelForEach(workers_, pieces, [&](int64_t i) {
        int64_t distinct = 1;
        for (int64_t k = cuts[i] + 1; k < cuts[i + 1]; ++k) {
          distinct += sorted.id(k) != sorted.id(k - 1);
        }
        slots[i + 1] = distinct;
      });
      std::partial_sum(slots.begin(), slots.end(), slots.begin());
    }
    ParallelForEach(workers_, pieces,
                    [&](int64_t i) { RunPiece(sorted, cuts[i], cuts[i + 1], slots[i]); });

    const int64_t used = slots.back(), step_bytes = step_width_ * SizeOf(real_);
    for (int64_t slot = used; slot < gradient_.count; ++slot) {
      WriteId(ids_, slot, bound_);
      if (factored_) WriteId(sources_, slot, 0);
    }
    FillZero(workers_, steps_.data + used * step_bytes, (gradient_.count - used) * step_bytes);
  }

 private:
  bool HasRows(const Buffer& buffer, int64_t rows) const {
    return buffer.dtype == real_ && buffer.rank > 0 && buffer.dims[0] == rows &&
           buffer.Count(1, buffer.rank) == step_width_;
  }

  void RunPiece(const SortedIds& sorted, int64_t begin, int64_t end, int64_t slot) const {
    const int64_t size = SizeOf(real_);
    const Scratch<> row(factored_ ? gradient_.terms.width * size : 0);
    const Scratch<> factors(factored_ ? (end - begin) * size : 0);
    ActiveKernels().step_rows(
        {rule_, sorted.Slice(begin, end), gradient_.terms, settings_.data, states_[0], states_[1],
         factored_ ? factors.get() : steps_.data + slot * step_width_ * size, row.get()});
    if (!factored_) {
      for (int64_t i = begin; i < end; ++i) {
        slot += i > begin && sorted.id(i) != sorted.id(i - 1);
        WriteId(ids_, slot, sorted.id(i));
      }
    } else if (real_ == Dtype::kFloat64) {
      ScaleTerms(sorted, begin, end, reinterpret_cast<const double*>(factors.get()));
    } else {
      ScaleTerms(sorted, begin, end, reinterpret_cast<const float*>(factors.get()));
    }
  }

  // Lists the terms in sorted order, which spares SparseAdd its sort, each times its id's factor.
  template <typename Real>
  void ScaleTerms(const SortedIds& sorted, int64_t begin, int64_t end, const Real* factor) const {
    const Terms& terms = gradient_.terms;
    const auto* const old_scales = reinterpret_cast<const Real*>(terms.scales);
    for (int64_t i = begin; i < end; ++i) {
      factor += i > begin && sorted.id(i) != sorted.id(i - 1);
      const int64_t k = sorted.position(i);
      WriteId(ids_, i, sorted.id(i));
      WriteId(sources_, i, terms.sources.data ? terms.sources[k] : k);
      reinterpret_cast<Real*>(steps_.data)[i] = old_scales ? *factor * old_scales[k] : *factor;
    }
  }

  const Workers& workers_;
  const Gradient gradient_;
  const Rule rule_;
  const bool factored_;
  const Dtype real_;
  const int64_t bound_, step_width_;
  const Buffer settings_, ids_, steps_, sources_;
  char* states_[2] = {};
};

}  // namespace

void SparseAdd(const Call& call) {
  const Gradient gradient(call);
  const Buffer initial = call.Operand(0), table = call.Result();
  Require(SameType(initial, table) && table.rank == 2 && table.dims[1] == gradient.terms.width,
          "a table as wide as the rows");
  Require(gradient.terms.dtype == table.dtype || gradient.terms.dtype == Widened(table.dtype),
          "rows of the table's dtype, or of the widened one");
  Initialize(call.workers(), table, initial);
  if (table.size() == 0) return;
  AddToRows(call.workers(), {table.dtype, table.data, table.dims[0], gradient.ids, gradient.count,
                             gradient.terms, /*merge_first=*/true});
}

void SparseStep(const Call& call) { Step(call).Run(); }

}  // namespace jax_aclnn::cpu
