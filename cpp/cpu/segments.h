// The segment engine: brings together the positions that name one row, for a reducer to combine.
//
// A reducer sees all of a row's positions at once and in order, however the work was divided, so
// its results do not depend on the number of threads. Time and memory follow the number of ids.
#pragma once

#include <span>

#include "core/axes.h"
#include "cpu/kernels/kernels.h"
#include "host/parallel.h"

namespace jax_aclnn {

// Some ids that follow one another, and which alone name the rows [first_row, end_row).
struct Window {
  int64_t begin, end, first_row, end_row;
};

// Each of `groups` tables has `bound` rows, and `count` ids that name them.
struct Destinations {
  Ids OfGroup(int64_t group) const {
    return ids + (group_starts ? group_starts->At(group)[0] : group * count);
  }

  Ids ids;
  int64_t groups, count, bound;
  const Axes<1>* group_starts = nullptr;  // If the groups' ids do not simply follow one another.
  // If not null, [groups, count]. Beside an id that is in range, one outside [0, source_bound) is
  // an error, which is thrown before the reducer can meet it.
  Ids sources = {};
  int64_t source_bound = 0;
  // If not empty, there is one group, and these tile its ids. An id outside its window is skipped.
  std::span<const Window> windows = {};
};

// Some rows of one group's table, and all the keys that name them. Positions count from the start
// of the group. The columns are all of them, unless there is just one row.
struct Segments {
  int64_t group, first_row, end_row;
  Keys keys;
  int64_t first_column, columns;
  int64_t keys_before = 0;  // If there is just one group: how many keys name earlier rows.
};

class Reducer {
 public:
  // Costs are in bytes moved.
  struct Traits {
    int64_t width;
    int64_t key_cost;
    // For each row, named or not. If this is not 0, Reduce() is given every row of every table.
    int64_t row_cost = 0;
    // Threads may divide a row that has many keys, at multiples of this many columns. 0 forbids it.
    int64_t column_step = 0;
    bool needs_sorting = true;  // If not, only the keys of each one id are sure to be in order.
  };

  explicit Reducer(const Traits& traits) : traits(traits) {}

  // Runs on many threads at once, on cells that no other call is given.
  virtual void Reduce(const Segments& segments) = 0;

  const Traits traits;

 protected:
  ~Reducer() = default;
};

// What the engine itself spends on a key, as the bytes that one thread could add in that time.
constexpr int64_t kSegmentKeyCost = 200;

// Skips ids outside [0, bound), and returns false if there was one.
bool ReduceSegments(const Workers& workers, const Destinations& to, Reducer& reducer);

}  // namespace jax_aclnn
