// Steps or stores the merged rows of a sparse gradient, a few at a time while they are in the
// cache.
//
// Each stage is a small function of those few rows, picked once for each job, so that rules and
// dtypes do not multiply.
#include <utility>

#include "cpu/kernels/numbers.h"
#include "cpu/kernels/terms.h"

namespace jax_aclnn {
namespace {

// A rule's square roots and divisions overlap from one row of a batch to the next.
constexpr int64_t kMostBatchRows = 16;

struct Batch {
  char *rows, *weights;  // Widened. Only a rule that reads the weights has them.
  int64_t count;
  int64_t ids[kMostBatchRows], slots[kMostBatchRows];  // The rows of the table, and of `out`.
};

using Stage = void (*)(const RowFinish& job, const Batch& batch);

struct RowMath {
  static INLINE float Sqrt(float value) { return __builtin_sqrtf(value); }
  static INLINE double Sqrt(double value) { return __builtin_sqrt(value); }
  static INLINE float Pow(float base, float power) { return __builtin_powf(base, power); }
  static INLINE double Pow(double base, double power) { return __builtin_pow(base, power); }
  template <typename Real>
  static INLINE Real MeanSquare(const Real* row, int64_t width) {
    return Dot(row, row, width) / width;
  }
};

template <typename Rule, typename Real, int... kSetting, int... kState>
INLINE void CallRule(const RowFinish& job, const Batch& batch,
                     std::integer_sequence<int, kSetting...>,
                     std::integer_sequence<int, kState...>) {
  const int64_t width = job.terms.width;
  const Real settings[] = {Read<Real>(job.settings[kSetting])...};
  for (int64_t r = 0; r < batch.count; ++r) {
    const RuleRow<Real> row = {.step = reinterpret_cast<Real*>(batch.rows) + r * width,
                               .weights = reinterpret_cast<Real*>(batch.weights) + r * width,
                               .width = width};
    Rule::Update(RowMath{}, row, settings[kSetting]...,
                 reinterpret_cast<Real*>(job.states[kState]) +
                     batch.ids[r] * (Rule::kInfo.states[kState].per_row ? 1 : width)...);
  }
}

template <typename Rule, typename Real>
void StepRows(const RowFinish& job, const Batch& batch) {
  CallRule<Rule, Real>(job, batch, std::make_integer_sequence<int, Rule::kInfo.setting_count()>(),
                       std::make_integer_sequence<int, Rule::kInfo.state_count()>());
}

template <typename Real, typename... Rule>
Stage StepStage(RuleList<Rule...>, int rule) {
  constexpr Stage kStages[] = {StepRows<Rule, Real>...};
  return kStages[rule];
}

// Calls body(values, cells, lanes) across each row of `values` and the row of `array` that it has
// the number of.
template <typename Cell, typename Array, typename Body>
INLINE void ForBatch(const RowFinish& job, const Batch& batch, char* values, Array* array,
                     const int64_t* numbers, const Body& body) {
  using Cells = std::conditional_t<std::is_const_v<Array>, const Cell, Cell>;
  const int64_t width = job.terms.width;
  auto* row = reinterpret_cast<Wide<Cell>*>(values);
  for (int64_t r = 0, count = batch.count; r < count; ++r, row += width) {
    Cells* const cells = reinterpret_cast<Cells*>(array) + numbers[r] * width;
    ForLanes<Wide<Cell>>(
        width, [&](int64_t i, auto lanes) INLINE_LAMBDA { body(row + i, cells + i, lanes); });
  }
}

template <typename Real>
void ScaleRows(const RowFinish& job, const Batch& batch) {
  Real* const values = reinterpret_cast<Real*>(batch.rows);
  const Real factor = Read<Real>(job.factor);
  for (int64_t i = 0, count = batch.count * job.terms.width; i < count; ++i) values[i] *= factor;
}

template <typename Half>
void RoundRows(const RowFinish& job, const Batch& batch) {
  float* const values = reinterpret_cast<float*>(batch.rows);
  ForLanes<float>(batch.count * job.terms.width, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    const auto rounded = Round<Half>(Load(lanes, values + i));
    Store(values + i, Load(lanes, reinterpret_cast<const Half*>(&rounded)));
  });
}

template <typename Cell>
void ReadWeights(const RowFinish& job, const Batch& batch) {
  ForBatch<Cell>(job, batch, batch.weights, job.old_table, batch.ids,
                 [](auto* row, auto* cells, auto lanes)
                     INLINE_LAMBDA { Store(row, Load(lanes, cells)); });
}

template <typename Cell>
void DecayRows(const RowFinish& job, const Batch& batch) {
  const auto decay = Read<Wide<Cell>>(job.decay);
  ForBatch<Cell>(job, batch, batch.rows, job.old_table, batch.ids,
                 [=](auto* row, auto* cells, auto lanes)
                     INLINE_LAMBDA { Store(row, Load(lanes, row) - decay * Load(lanes, cells)); });
}

// Adding zero first turns -0 into 0, as merging would if the row were stored and added later.
template <typename Cell>
void AddRowsToTable(const RowFinish& job, const Batch& batch) {
  ForBatch<Cell>(job, batch, batch.rows, job.new_table, batch.ids,
                 [](auto* row, auto* cells, auto lanes) INLINE_LAMBDA {
                   Store(cells, Load(lanes, cells) + (Load(lanes, row) + Wide<Cell>{0}));
                 });
}

template <typename Cell>
void StoreRows(const RowFinish& job, const Batch& batch) {
  ForBatch<Cell>(job, batch, batch.rows, job.out, batch.slots,
                 [stream = job.streams_by_id](auto* row, auto* cells, auto lanes) INLINE_LAMBDA {
                   const auto rounded = Round<Cell>(Load(lanes, row));
                   stream ? Stream(cells, rounded) : Write(cells, rounded);
                 });
}

// All that happens to a row once it is merged.
class Stages {
 public:
  explicit Stages(const RowFinish& job) : job_(job) {
    const int64_t width = job.terms.width;
    const bool is_double = job.terms.dtype == Dtype::kFloat64;
    if (job.factor) Append(is_double ? ScaleRows<double> : ScaleRows<float>);
    AppendRounding(job.gradient_precision);
    if (job.old_table) FetchRowsOf(job.old_table, width * SizeOf(job.table_dtype));
    if (job.rule >= 0) {
      const RuleInfo& rule = Rules::kInfos[job.rule];
      if (rule.reads_weights)
        WithFloat(job.table_dtype, [&](auto tag) { Append(ReadWeights<TYPE_OF(tag)>); });
      Append(is_double ? StepStage<double>(Rules{}, job.rule)
                       : StepStage<float>(Rules{}, job.rule));
      for (int i = 0; i < kMostStates && job.states[i]; ++i) {
        FetchRowsOf(job.states[i],
                    (rule.states[i].per_row ? 1 : width) * SizeOf(Widened(job.terms.dtype)));
      }
    }
    if (job.decay) WithFloat(job.table_dtype, [&](auto tag) { Append(DecayRows<TYPE_OF(tag)>); });
    AppendRounding(job.step_precision);
    if (job.new_table)
      WithFloat(job.table_dtype, [&](auto tag) { Append(AddRowsToTable<TYPE_OF(tag)>); });
    if (job.out) WithFloat(job.out_dtype, [&](auto tag) { Append(StoreRows<TYPE_OF(tag)>); });
  }

  // Fetches what the stages will read of this row.
  INLINE void Fetch(int64_t id) const {
    for (int i = 0; i < fetch_count_; ++i) fetches_[i](id);
  }

  INLINE void Run(const Batch& batch) const {
    for (int i = 0; i < stage_count_; ++i) stages_[i](job_, batch);
  }

 private:
  void Append(Stage stage) { stages_[stage_count_++] = stage; }

  void AppendRounding(Precision precision) {
    if (precision == Precision::kBfloat16) Append(RoundRows<Bfloat16>);
    if (precision == Precision::kFloat16) Append(RoundRows<Float16>);
  }

  void FetchRowsOf(const char* array, int64_t row_bytes) {
    fetches_[fetch_count_++] = RowPrefetcher(array, row_bytes, row_bytes);
  }

  const RowFinish& job_;
  RowPrefetcher fetches_[kMostStates + 1];
  Stage stages_[8];
  int fetch_count_ = 0, stage_count_ = 0;
};

template <typename T>
void FinishRowsOf(const RowFinish& job, const Stages& stages) {
  using Real = Wide<T>;
  const Keys keys = job.keys;
  const Terms terms = job.terms;
  const int64_t width = terms.width, out_bytes = width * SizeOf(job.out_dtype);
  const int64_t capacity = Min(kMostBatchRows, kBatchBytes / (width * sizeof(Real) + 1) + 1);
  const TermSources sources(terms);
  const RowPrefetcher fetch_term(terms.rows, width * sizeof(T), width * sizeof(T));
  const RowPrefetcher fetch_out(job.out, out_bytes, out_bytes);
  const bool by_id = job.streams_by_id, fetches_out = job.out && !by_id, reads_terms = !job.sums;
  const auto fetch = [&](int64_t i) INLINE_LAMBDA {
    stages.Fetch(keys.id(i));
    if (fetches_out) fetch_out(keys.position(i));
    if (!reads_terms) return;
    PrefetchFactors(terms, keys.position(Min(i + kMostBatchRows, keys.count - 1)), sizeof(Real));
    fetch_term(sources[keys.position(i)]);
  };
  const int64_t ahead = capacity + 2;
  for (int64_t i = 0; i < Min(ahead, keys.count); ++i) fetch(i);
  Batch batch;
  batch.weights = job.scratch + capacity * width * sizeof(Real);
  for (int64_t first = 0; first < keys.count; first += capacity) {
    batch.rows = reads_terms ? job.scratch : job.sums + first * width * sizeof(Real);
    batch.count = Min(capacity, keys.count - first);
    for (int64_t r = 0, count = batch.count; r < count; ++r) {
      if (first + r + ahead < keys.count) fetch(first + r + ahead);
      const int64_t id = keys.id(first + r), k = keys.position(first + r);
      batch.ids[r] = id;
      batch.slots[r] = by_id ? id : k;
      if (!reads_terms) continue;
      const T* const term = reinterpret_cast<const T*>(terms.rows) + sources[k] * width;
      const Real scale =
          terms.scales
              ? reinterpret_cast<const Real*>(terms.scales)[terms.scales_rows ? sources[k] : k]
              : 1;
      Real* const row = reinterpret_cast<Real*>(batch.rows) + r * width;
      ForLanes<Real>(width, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        Store(row + i, Real{0} + scale * Load(lanes, term + i));
      });
    }
    stages.Run(batch);
  }
  if (by_id) FinishStreaming();
}

void FinishRows(const RowFinish& job) {
  const Stages stages(job);
  WithFloat(job.terms.dtype, [&](auto tag) { FinishRowsOf<TYPE_OF(tag)>(job, stages); });
}

}  // namespace

void KERNEL_LEVEL::ListFinishRows(Kernels& kernels) { kernels.finish_rows = FinishRows; }

}  // namespace jax_aclnn
