// The operands of the handlers that read a TableSet's features, checked.
#pragma once

#include <vector>

#include "args/common.h"

namespace jax_aclnn {

// FEATURES: ids... offsets... weights..., as the user gave them. Every feature has ids, a ragged
// one has offsets, and a weighted one has widened weights like its ids. The attribute "features"
// has a line with the name of each, and "slots" has these integers for each:
//
//   array first_row rows   which array holds its table, and where in that array
//   pooling                a Pooling, or 3 for none
//   out_of_range           an OutOfRange, or 3 to wrap
//   form                   0 for dense, 1 for ragged, and 2 for ragged with weights
//
// Dense ids that are pooled are [bags, ...]. Ragged ids are [*lists, length], with offsets
// [*lists, bags + 1]. Without pooling, each id is a bag, which is empty after the last offset.
struct FeatureArg {
  int64_t total_bags() const { return lists * bags; }

  int64_t array, first_row, rows;
  std::optional<Pooling> pooling;
  OutOfRange out_of_range;
  bool wraps;
  Buffer ids;
  std::optional<Buffer> offsets, weights;
  int64_t lists, length, bags;  // Ids and bags in each list.
};

// The handler "check_features" takes FEATURES alone, and gives "zero".
std::vector<FeatureArg> FeaturesOf(const Call& call);

// tables... shard? FEATURES -> pooled..., with a row for each bag of each feature. If the attribute
// "joined" is 1, there is one result [bags, sum of widths]. A result may be float32 for a half
// table. The attribute "bits" has a number for each table, which is 0 unless it is quantized as in
// args/bag.h.
//
// With `shard`, each array is cut into equal parts by rows, and the table is the part of that
// number. The other parts' ids count towards a divisor, but add nothing, and no sum is rounded.
struct PoolFeaturesArgs {
  struct Source {
    Buffer table;
    int bits;
    Dtype dtype;  // This is the dtype of its values.
    int64_t width;
  };
  struct Destination {
    char* data;
    Dtype dtype;
    int64_t stride_bytes;
  };

  explicit PoolFeaturesArgs(const Call& call);

  std::vector<FeatureArg> features;
  std::optional<Buffer> shard;
  std::vector<Source> sources;            // Each array has one.
  std::vector<Destination> destinations;  // Each feature has one.
  std::vector<Buffer> results;
};

// FEATURES -> ids sources scales?, each with an entry for every id of every feature in turn: the
// TERMS of args/sparse.h. An id that is skipped becomes the attribute "bound". The attribute
// "sources" has two numbers for each feature: the source of its first bag, and the step to the
// next.
struct FeatureTermsArgs {
  explicit FeatureTermsArgs(const Call& call);

  std::vector<FeatureArg> features;
  std::vector<int64_t> first_sources, source_steps;
  int64_t bound;
  Buffer ids, sources;
  std::optional<Buffer> scales;
};

}  // namespace jax_aclnn
