// One call of a handler, what it should give, and the checks that every handler goes through.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "draw.h"
#include "host/call.h"

namespace jax_aclnn::test {

// The buffers on one side of a call. Several may have one name.
struct Buffers : std::vector<std::pair<std::string, Array>> {
  using vector::vector;

  // Leaves out an array that is absent.
  void Add(const std::string& name, const std::optional<Array>& array) {
    if (array) emplace_back(name, *array);
  }
};

struct Example {
  // Notes an id that the handler will meet, and returns whether it is in range.
  bool Accepts(const Array& ids, int64_t position, int64_t bound);
  bool has_bad_id() const { return first_bad_ != INT64_MAX; }
  std::string Describe() const;

  HostHandler handler = nullptr;
  Buffers operands;
  std::map<std::string, int64_t> integers;
  std::map<std::string, std::vector<int64_t>> lists;
  std::map<std::string, std::string> texts;
  std::map<std::string, std::string>
      in_place;  // Results, and the operands whose memory they may be.
  // What the handler does not check: operands that another one makes, and attributes that size
  // its scratch space.
  std::set<std::string> trusted;

  Buffers expected;            // With bad ids ignored.
  bool exact = true;           // Or else floats may differ by the order of their operations.
  std::string error;           // Part of the message under "raise", if there is one.
  bool always_raises = false;  // Under "ignore" too.
  // Where several results are right, rewrites any of them as the expected one.
  std::function<void(Buffers&)> normalise;

 private:
  int64_t first_bad_ = INT64_MAX;
};

// Prints the message and ends the program.
[[noreturn]] void Fail(const std::string& message);

// At every SIMD level and every thread count, paired at random and sometimes in place, the results
// are the expected ones and have the same bits. The error is the expected one too.
void CheckResults(Example& example, Draw& draw);

// Whichever scratch allocation fails, the handler throws std::bad_alloc. Returns how many it tried.
int64_t CheckFailedAllocations(Example& example);

// With a shape, dtype or attribute changed at random, the handler throws std::invalid_argument or
// else stays inside the buffers, which it takes a sanitizer to tell.
void CheckInconsistentCalls(const Example& example, Draw& draw);

// Each of these draws a call, and works out its results with plain loops.
Example Embedding(Draw& draw);
Example Take(Draw& draw);
Example IndexAdd(Draw& draw);
Example IndexCopy(Draw& draw);
Example CheckIndex(Draw& draw);
Example PoolFeatures(Draw& draw);
Example FeatureTerms(Draw& draw);
Example CheckFeatures(Draw& draw);
Example FindKeys(Draw& draw);
Example InsertKeys(Draw& draw);
Example TopK(Draw& draw);
Example Report(Draw& draw);
Example After(Draw& draw);
Example Gather(Draw& draw);
Example ScatterAdd(Draw& draw);
Example Scatter(Draw& draw);
Example SortSegments(Draw& draw);
Example EdgeReduce(Draw& draw);
Example EdgeDots(Draw& draw);
Example SegmentSoftmax(Draw& draw);
Example Lerp(Draw& draw);
Example Split(Draw& draw);
Example Concatenate(Draw& draw);
Example EmbeddingBag(Draw& draw);
Example EmbeddingBagBackward(Draw& draw);
Example EmbeddingBagDots(Draw& draw);
Example Quantize(Draw& draw);
Example QuantizedBag(Draw& draw);
Example SparseMerge(Draw& draw);
Example SparseAdd(Draw& draw);
Example SparseStep(Draw& draw);

// `root` is an installation that tests/doubles/cann_simulator built.
void UseSimulator(const std::string& root);
bool AscendTakes(const std::string& handler, const Example& example);
bool RoundsDifferentlyOnAscend(const std::string& handler);
// Closes the device. The simulator has seen no misuse, and holds no handle.
void CheckSimulatorIsClean(const std::string& root);

// The parts that need no handler.
void CheckConversions();
void CheckParallelLoop();
void CheckSegments();

}  // namespace jax_aclnn::test
