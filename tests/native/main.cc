// Usage: check [most elements in an array] [seed] [root of a simulated CANN]
//
// With a root, this checks the Ascend handlers in place of all the rest.
#include <cstdio>
#include <cstdlib>
#include <span>

#include "ascend/handlers.h"
#include "cpu/handlers.h"
#include "example.h"

namespace jax_aclnn::test {
namespace {

struct Subject {
  const char* name;
  Example (*draw)(Draw&);
};

constexpr Subject kSubjects[] = {
    {"embedding", Embedding},
    {"take", Take},
    {"index_add", IndexAdd},
    {"index_copy", IndexCopy},
    {"after", After},
    {"check_index", CheckIndex},
    {"pool_features", PoolFeatures},
    {"feature_terms", FeatureTerms},
    {"check_features", CheckFeatures},
    {"find_keys", FindKeys},
    {"insert_keys", InsertKeys},
    {"top_k", TopK},
    {"report", Report},
    {"gather", Gather},
    {"scatter_add", ScatterAdd},
    {"scatter", Scatter},
    {"sort_segments", SortSegments},
    {"edge_reduce", EdgeReduce},
    {"edge_dots", EdgeDots},
    {"segment_softmax", SegmentSoftmax},
    {"lerp", Lerp},
    {"lerp_inplace", Lerp},
    {"split", Split},
    {"concatenate", Concatenate},
    {"embedding_bag", EmbeddingBag},
    {"embedding_bag_backward", EmbeddingBagBackward},
    {"embedding_bag_dots", EmbeddingBagDots},
    {"quantize", Quantize},
    {"quantized_bag", QuantizedBag},
    {"sparse_merge", SparseMerge},
    {"sparse_add", SparseAdd},
    {"sparse_step", SparseStep},
};

const Subject& SubjectOf(const std::string& handler) {
  for (const Subject& subject : kSubjects) {
    if (handler == subject.name) return subject;
  }
  Fail("nothing draws a call of " + handler);
}

struct Round {
  int64_t scale, calls;
};

// From less than a vector, through work for several threads, to results that bypass the cache.
constexpr Round kRounds[] = {{12, 100}, {200, 400}, {5'000, 30}, {200'000, 6}, {2'500'000, 1}};

void CheckHandlers(std::span<const NamedHandler> handlers, bool on_ascend, int64_t most_elements,
                   uint64_t seed) {
  int64_t failed_allocations = 0;
  for (const NamedHandler& handler : handlers) {
    std::printf("%s: ", handler.name);
    std::fflush(stdout);
    int64_t calls = 0;
    for (const Round& round : kRounds) {
      for (int64_t i = 0; i < round.calls && round.scale <= most_elements; ++i) {
        Draw draw(++seed, round.scale);
        Example example = SubjectOf(handler.name).draw(draw);
        if (on_ascend && !AscendTakes(handler.name, example)) continue;
        example.handler = handler.run;
        if (on_ascend) example.texts["op"] = draw.OneIn(3) ? "index_select" : handler.name;
        if (on_ascend && RoundsDifferentlyOnAscend(handler.name)) example.exact = false;
        ++calls;
        CheckResults(example, draw);
        if (i % 4 == 3) failed_allocations += CheckFailedAllocations(example);
        if (round.scale < 100) CheckInconsistentCalls(example, draw);
      }
    }
    std::printf("%lld calls passed\n", static_cast<long long>(calls));
  }
  if (failed_allocations == 0) Fail("no allocation was made to fail");
}

}  // namespace
}  // namespace jax_aclnn::test

int main(int argc, char** argv) {
  using namespace jax_aclnn;
  using namespace jax_aclnn::test;
  const int64_t most_elements = argc > 1 ? std::atoll(argv[1]) : INT64_MAX;
  const uint64_t seed = argc > 2 ? std::atoll(argv[2]) << 32 : 0;
  if (argc > 3) {
    UseSimulator(argv[3]);
    CheckHandlers(ascend::kHandlers, /*on_ascend=*/true, most_elements, seed);
    CheckSimulatorIsClean(argv[3]);
  } else {
    CheckParallelLoop();
    CheckSegments();
    CheckConversions();
    CheckHandlers(cpu::kHandlers, /*on_ascend=*/false, most_elements, seed);
  }
}
