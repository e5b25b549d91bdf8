// The choices that travel as string attributes, and their names. The kernels include this too.
#pragma once

namespace jax_aclnn {

template <typename Enum>
struct Named {
  const char* name;
  Enum value;
};

// kPad skips -1, and raises for any other id that is out of range.
enum class OutOfRange { kRaise, kPad, kIgnore };
constexpr Named<OutOfRange> kOutOfRangeNames[] = {
    {"raise", OutOfRange::kRaise}, {"pad", OutOfRange::kPad}, {"ignore", OutOfRange::kIgnore}};

// How a bag reduces its rows.
enum class BagMode {
  kSum,
  kMean,
  kMax,
  kArgmax,  // For each column, the position in the list of its first maximum, or -1.
  kPick,    // For each column, the value at a position that kArgmax gave.
};
constexpr Named<BagMode> kBagModeNames[] = {{"sum", BagMode::kSum},
                                            {"mean", BagMode::kMean},
                                            {"max", BagMode::kMax},
                                            {"argmax", BagMode::kArgmax},
                                            {"pick", BagMode::kPick}};

// What a bag's weighted sum is divided by: 1, the sum of its weights, or the root of their
// squares'.
enum class Pooling { kSum, kMean, kSqrtn };
constexpr Named<Pooling> kPoolingNames[] = {
    {"sum", Pooling::kSum}, {"mean", Pooling::kMean}, {"sqrtn", Pooling::kSqrtn}};

// How the values that meet in one cell combine. In a maximum or a minimum, a NaN wins.
enum class Reduction { kSum, kMax, kMin, kProduct, kLast };
constexpr Named<Reduction> kReductionNames[] = {{"sum", Reduction::kSum},
                                                {"max", Reduction::kMax},
                                                {"min", Reduction::kMin},
                                                {"prod", Reduction::kProduct},
                                                {"last", Reduction::kLast}};

// Why a row cannot be quantized. Python's `Fault` has the same numbers.
enum class RowFault { kNone, kNotFinite, kPastTheRange };

// What a float32 value is rounded to, before it is used as float32 again.
enum class Precision { kFull, kBfloat16, kFloat16 };
constexpr Named<Precision> kPrecisionNames[] = {{"full", Precision::kFull},
                                                {"bfloat16", Precision::kBfloat16},
                                                {"float16", Precision::kFloat16}};

// What a report found fault with.
enum class Subject { kIndex, kOffsets, kFeatureIndex, kFeatureOffsets, kRows };
constexpr Named<Subject> kSubjectNames[] = {{"index", Subject::kIndex},
                                            {"offsets", Subject::kOffsets},
                                            {"feature index", Subject::kFeatureIndex},
                                            {"feature offsets", Subject::kFeatureOffsets},
                                            {"rows", Subject::kRows}};

}  // namespace jax_aclnn
