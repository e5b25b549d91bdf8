// Usage: check [most elements in an array] [seed]
#include <cstdio>
#include <cstdlib>

#include "example.h"

namespace jax_aclnn::test {
namespace {

struct Subject {
  const char* name;
  Example (*draw)(Draw&);
};

constexpr Subject kSubjects[] = {
    {"embedding", Embedding},
    {"index_add", IndexAdd},
    {"check_index", CheckIndex},
    {"report", Report},
    {"gather", Gather},
    {"scatter_add", ScatterAdd},
    {"lerp", Lerp},
    {"split", Split},
    {"concatenate", Concatenate},
    {"embedding_bag", EmbeddingBag},
    {"embedding_bag_backward", EmbeddingBagBackward},
    {"embedding_bag_dots", EmbeddingBagDots},
    {"sparse_add", SparseAdd},
    {"sparse_step", SparseStep},
};

struct Round {
  int64_t scale, calls;
};

// From less than a vector, through work for several threads, to results that bypass the cache.
constexpr Round kRounds[] = {{12, 150}, {200, 750}, {5'000, 60}, {200'000, 14}, {2'500'000, 1}};

void CheckHandlers(int64_t most_elements, uint64_t seed) {
  int64_t failed_allocations = 0;
  for (const Subject& subject : kSubjects) {
    std::printf("%s: ", subject.name);
    std::fflush(stdout);
    int64_t calls = 0;
    for (const Round& round : kRounds) {
      for (int64_t i = 0; i < round.calls && round.scale <= most_elements; ++i, ++calls) {
        Draw draw(++seed, round.scale);
        Example example = subject.draw(draw);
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
  using namespace jax_aclnn::test;
  CheckParallelLoop();
  CheckConversions();
  CheckHandlers(argc > 1 ? std::atoll(argv[1]) : INT64_MAX,
                argc > 2 ? std::atoll(argv[2]) << 32 : 0);
}
