#include "args/sparse.h"

#include <algorithm>
#include <limits>

namespace jax_aclnn {
namespace {

// A result like the ids, which is padded with the bound.
void RequirePaddedIds(const Buffer& ids, const GradientArgs& gradient) {
  Require(SameType(ids, gradient.index.buffer), "ids like the gradient's");
  const int64_t most = ids.dtype == Dtype::kInt32 ? int64_t{std::numeric_limits<int32_t>::max()}
                                                  : int64_t{std::numeric_limits<uint32_t>::max()};
  Require(ids.element_bytes() == 8 || gradient.bound <= most, "a bound that fits the ids' dtype");
}

Precision PrecisionOf(const Call& call, std::string_view attribute, Dtype rows) {
  if (!call.HasText(attribute)) return Precision::kFull;
  const Precision precision = call.Choice(attribute, kPrecisionNames).value;
  Require(precision == Precision::kFull || rows != Dtype::kFloat64, "full precision for float64");
  return precision;
}

// If there is an attribute "rows_shape", the rows are read in that shape.
Buffer RowsOf(const Call& call) {
  const Buffer given = call.Operand("rows");
  const auto shape = call.Integers("rows_shape");
  if (shape.empty()) return given;
  const Buffer rows = {given.data, given.dtype, shape.data(), std::ssize(shape)};
  Require(std::ranges::min(shape) >= 0 && rows.size() == given.size(), "a shape for the rows");
  return rows;
}

Updated UpdatedOf(const Call& call, std::string_view name) {
  const Updated array = {.before = call.Operand(name), .after = call.Result(name)};
  Require(SameType(array.before, array.after), "a result like the operand of its name");
  return array;
}

}  // namespace

GradientArgs::GradientArgs(const Call& call)
    : index(IndexArg::Padded(call, call.Integer("bound"))),
      rows(RowsOf(call)),
      sources(call.OptionalOperand("sources")),
      scales(call.OptionalOperand("scales")),
      factor(call.OptionalOperand("factor")),
      tables(call.OptionalOperand("tables")),
      precision(PrecisionOf(call, "precision", rows.dtype)),
      real(Widened(rows.dtype)),
      axis(AxisOf(call, rows)),
      bound(index.bound) {
  const Buffer& ids = index.buffer;
  Require(ids.rank == axis + 1 && SameAxes(ids, 0, rows, 0, axis) && IsFloat(rows.dtype),
          "ids and rows of floats for each group");
  groups = ids.Count(0, axis);
  count = ids.dims[axis];
  width = rows.Count(axis + 1, rows.rank);
  source_rows = rows.dims[axis];
  if (sources) RequireIdDtype(*sources);
  Require(!sources || SameShape(*sources, ids), "a source for each id");
  repeat = sources || source_rows == 0 ? 1 : count / source_rows;
  Require(sources || source_rows * repeat == count, "as many ids for each row");
  Require(repeat <= 1 || count <= std::numeric_limits<int64_t>::max() / repeat,
          "fewer ids for each row");
  Require(!scales || (SameShape(*scales, ids) && scales->dtype == real),
          "a widened scale for each id");
  Require(!factor || IsSetting(*factor), "a widened factor for each group");
  if (tables) RequireIdDtype(*tables);
  Require(!tables || (axis == 0 && tables->rank == 2 && tables->dims[1] == 3),
          "three numbers for each table");
}

bool GradientArgs::HasRows(const Buffer& buffer, int64_t length) const {
  return buffer.rank == rows.rank && SameAxes(buffer, 0, rows, 0, axis) &&
         buffer.dims[axis] == length &&
         SameAxes(buffer, axis + 1, rows, axis + 1, rows.rank - axis - 1);
}

bool GradientArgs::IsSetting(const Buffer& buffer) const {
  return buffer.dtype == real && buffer.rank == axis && SameAxes(buffer, 0, rows, 0, axis);
}

SparseMergeArgs::SparseMergeArgs(const Call& call)
    : gradient(call), merged(call.Result("merged")), firsts(call.OptionalResult("firsts")) {
  Require(Widened(merged.dtype) == gradient.real && gradient.HasRows(merged, gradient.count),
          "a merged row for each id");
  if (firsts) RequirePaddedIds(*firsts, gradient);
}

SparseAddArgs::SparseAddArgs(const Call& call) : gradient(call), table(UpdatedOf(call, "table")) {
  Require(gradient.HasRows(table.after, gradient.bound), "a table of the gradient's shape");
  Require(Widened(table.after.dtype) == gradient.real, "rows that widen as the table does");
}

SparseStepArgs::SparseStepArgs(const Call& call)
    : gradient(call),
      rule(call.Choice("rule", Rules::kInfos)),
      precision(PrecisionOf(call, "step_precision", gradient.real)),
      decay(call.OptionalOperand("decay")),
      old_table(call.OptionalOperand("table")),
      new_table(call.OptionalResult("table")),
      steps(call.OptionalResult("steps")) {
  for (int i = 0; i < rule.setting_count(); ++i) {
    settings[i] = call.Operand(rule.settings[i]);
    Require(gradient.IsSetting(settings[i]), "widened settings for each group");
  }
  for (int i = 0; i < rule.state_count(); ++i) {
    states[i] = UpdatedOf(call, rule.states[i].name);
    const Buffer& state = states[i].after;
    const int64_t axis = gradient.axis;
    const bool fits = rule.states[i].per_row
                          ? state.rank == axis + 1 && SameAxes(state, 0, gradient.rows, 0, axis) &&
                                state.dims[axis] == gradient.bound
                          : gradient.HasRows(state, gradient.bound);
    Require(fits && state.dtype == gradient.real, "widened state for each row");
  }
  Require(call.result_count() == rule.state_count() + new_table.has_value() + steps.has_value(),
          "only results that the rule gives");
  Require(!decay || (gradient.IsSetting(*decay) && old_table),
          "a widened decay for each group, and a table");
  Require(!rule.reads_weights || old_table, "a table for a rule that reads it");
  Require(!old_table || (Widened(old_table->dtype) == gradient.real &&
                         gradient.HasRows(*old_table, gradient.bound)),
          "a table of the gradient's shape");
  Require(!new_table || (old_table && SameType(*old_table, *new_table)),
          "a result like the operand of its name");
  Require(!steps ||
              (Widened(steps->dtype) == gradient.real && gradient.HasRows(*steps, gradient.count)),
          "a step for each id");
}

}  // namespace jax_aclnn
