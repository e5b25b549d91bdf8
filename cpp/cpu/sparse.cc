// Sparse gradients: merging one, adding one to a table, and turning one into an optimizer's step.
#include "args/sparse.h"

#include <cstring>
#include <vector>

#include "cpu/handlers.h"
#include "cpu/repeats.h"
#include "cpu/row_writes.h"
#include "host/index.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

std::vector<Window> WindowsOf(const GradientArgs& op) {
  std::vector<Window> windows;
  if (!op.tables) return windows;
  const Ids numbers = IdsOf(*op.tables);
  Window last = {};
  for (int64_t i = 0; i < op.tables->size(); i += 3) {
    const int64_t count = numbers[i], first_row = numbers[i + 1], rows = numbers[i + 2];
    Require(0 <= count && count <= op.count - last.end && last.end_row <= first_row && 0 <= rows &&
                rows <= op.bound - first_row,
            "tables in order, within the ids and the rows");
    windows.push_back(last = {last.end, last.end + count, first_row, first_row + rows});
  }
  Require(last.end == op.count, "a table for each id");
  return windows;
}

// The operands, with the contents of their ids.
struct HostGradient : GradientArgs {
  explicit HostGradient(const GradientArgs& args)
      : GradientArgs(args),
        ids(index),
        windows(WindowsOf(args)),
        to{.ids = ids.ids(),
           .groups = groups,
           .count = count,
           .bound = bound,
           .sources = sources ? IdsOf(*sources) : Ids{},
           .source_bound = source_rows,
           .windows = windows} {}

  // A job that merges the terms of the first group, and does nothing with them yet.
  RowFinish Merge() const {
    return {.terms = {.dtype = rows.dtype,
                      .rows = rows.data,
                      .width = width,
                      .sources = to.sources,
                      .scales = scales ? scales->data : nullptr,
                      .repeat = repeat},
            .factor = factor ? factor->data : nullptr,
            .gradient_precision = precision};
  }

  // Moves a job for the first group to another.
  RowFinish ForGroup(RowFinish job, int64_t group) const {
    if (group == 0) return job;
    const auto advance = [group](auto*& data, int64_t cells, Dtype dtype) {
      if (data) data += group * cells * SizeOf(dtype);
    };
    job.terms = TermsOfGroup(job.terms, group, count, source_rows);
    advance(job.factor, 1, real);
    advance(job.decay, 1, real);
    for (const char*& setting : job.settings) advance(setting, 1, real);
    for (int i = 0; i < kMostStates && job.states[i]; ++i) {
      advance(job.states[i], Rules::kInfos[job.rule].states[i].per_row ? bound : bound * width,
              real);
    }
    if (job.old_table) advance(job.old_table, bound * width, job.table_dtype);
    if (job.new_table) advance(job.new_table, bound * width, job.table_dtype);
    if (job.out) advance(job.out, count * width, job.out_dtype);
    return job;
  }

  int64_t row_bytes() const { return width * SizeOf(real); }

  const Index ids;
  const std::vector<Window> windows;
  const Destinations to;
};

void WriteId(const Buffer& buffer, int64_t position, int64_t id) {
  if (buffer.element_bytes() == 8) {
    reinterpret_cast<int64_t*>(buffer.data)[position] = id;
  } else {
    reinterpret_cast<int32_t*>(buffer.data)[position] = id;
  }
}

// Runs a job on every distinct id. Its `out`, like `firsts`, is in first-position layout.
class MergeReducer final : public Reducer {
 public:
  MergeReducer(const HostGradient& gradient, const RowFinish& job,
               std::optional<Buffer> firsts = std::nullopt)
      : Reducer({.width = gradient.width,
                 .key_cost = 2 * gradient.row_bytes(),
                 .needs_sorting = false}),
        gradient_(gradient),
        job_(job),
        firsts_(firsts) {}

  void Run(const Workers& workers) {
    if (!ReduceSegments(workers, gradient_.to, *this) && (job_.out || firsts_))
      ClearPadding(workers);
  }

 private:
  void Reduce(const Segments& segments) override {
    const Repeats repeats(segments);
    const int64_t first = segments.group * gradient_.count;
    for (int64_t i = 0; (job_.out || firsts_) && i < repeats.terms.count; ++i)
      Clear(first + repeats.terms.position(i));
    for (const Keys& keys : {repeats.singles, repeats.repeated}) {
      for (int64_t i = 0; firsts_ && i < keys.count; ++i)
        WriteId(*firsts_, first + keys.position(i), keys.id(i));
    }
    if (gradient_.width > 0) MergeAndFinish(repeats, gradient_.ForGroup(job_, segments.group));
  }

  int64_t out_bytes() const { return job_.out ? gradient_.width * SizeOf(job_.out_dtype) : 0; }

  // As for a position that is not the first of an id.
  void Clear(int64_t k) const {
    if (out_bytes() > 0) std::memset(job_.out + k * out_bytes(), 0, out_bytes());
    if (firsts_) WriteId(*firsts_, k, gradient_.bound);
  }

  void ClearPadding(const Workers& workers) const {
    ParallelFor(workers, gradient_.groups * gradient_.count,
                GrainFor(out_bytes() + sizeof(int64_t)), [&](int64_t k, int64_t end) {
                  for (; k < end; ++k) {
                    if (!InRange(gradient_.to.ids[k], gradient_.bound)) Clear(k);
                  }
                });
  }

  const HostGradient& gradient_;
  const RowFinish job_;
  const std::optional<Buffer> firsts_;
};

// Gives `result` its value before the step. The attribute "lasting" names the operands that live
// on.
char* Resume(const HostCall& call, std::string_view name, const Buffer& result,
             const std::optional<Buffer>& before) {
  Initialize(call.workers(), result, before);
  const auto lasting = Words(call.HasText("lasting") ? call.Text("lasting") : "");
  if (std::find(lasting.begin(), lasting.end(), name) != lasting.end()) MoveToHugePages(result);
  return result.data;
}

}  // namespace

void SparseMerge(const HostCall& call) {
  const SparseMergeArgs op(call);
  const HostGradient gradient(op.gradient);
  RowFinish job = gradient.Merge();
  job.out_dtype = op.merged.dtype;
  job.out = op.merged.data;
  PrepareResult(op.merged);
  MergeReducer(gradient, job, op.firsts).Run(call.workers());
}

void SparseAdd(const HostCall& call) {
  const SparseAddArgs op(call);
  const HostGradient gradient(op.gradient);
  RowFinish job = gradient.Merge();
  job.table_dtype = op.table.after.dtype;
  job.old_table = job.new_table = Resume(call, "table", op.table.after, op.table.before);
  MergeReducer(gradient, job).Run(call.workers());
}

void SparseStep(const HostCall& call) {
  const SparseStepArgs op(call);
  const HostGradient gradient(op.gradient);
  RowFinish job = gradient.Merge();
  job.step_precision = op.precision;
  job.rule = &op.rule - Rules::kInfos;
  for (int i = 0; i < op.rule.setting_count(); ++i) job.settings[i] = op.settings[i].data;
  for (int i = 0; i < op.rule.state_count(); ++i) {
    job.states[i] = Resume(call, op.rule.states[i].name, op.states[i].after, op.states[i].before);
  }
  if (op.decay) job.decay = op.decay->data;
  if (op.old_table) {
    job.table_dtype = op.old_table->dtype;
    job.old_table = op.old_table->data;
  }
  if (op.new_table)
    job.old_table = job.new_table = Resume(call, "table", *op.new_table, op.old_table);
  if (op.steps) {
    PrepareResult(*op.steps);
    job.out_dtype = op.steps->dtype;
    job.out = op.steps->data;
  }
  MergeReducer(gradient, job).Run(call.workers());
}

}  // namespace jax_aclnn::cpu
