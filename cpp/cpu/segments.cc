// A key is, from its top bits down, a group, an id and a position. The first two together are its
// destination, so that one list of tasks, each a range of destinations, spans all the groups.
#include "cpu/segments.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/sort_keys.h"
#include "host/index.h"
#include "host/memory.h"

namespace jax_aclnn {
namespace {

// A task's keys, and the spare copy that a sort needs, stay in the second-level cache.
constexpr int64_t kMostCachedKeys = 16 << 10;
// A table with up to this many ids is one task, unless the threads need it divided. One task reads
// the terms once and in order, where each of several would read most of them. Past this, the hash
// table of its ids would leave the last-level cache.
constexpr int64_t kMostUndividedKeys = 1 << 20;
// A chunk has a count for every bin, which it takes this many ids to be worth.
constexpr int64_t kFewestChunkIds = 4 << 10;
constexpr int64_t kMostChunkIds = 1 << 30;  // Its counts have 32 bits.
// The write positions of a chunk, a cache line for each bin, stay near the first-level cache.
constexpr int64_t kMostBins = 1 << 10;
// Enough to even out the threads, and to make tasks of one size out of bins that are not.
constexpr int64_t kTasksPerThread = 8, kBinsPerTask = 4;

int BitsFor(int64_t values) { return std::bit_width<uint64_t>(std::max<int64_t>(values, 1) - 1); }

// The keys of the destinations [first, end). They are sorted if they span several groups.
struct Piece {
  uint64_t first, end;
  const uint64_t* keys;
  int64_t count;
  int64_t first_column, columns;
  int64_t keys_before = 0;
};

// Makes keys, and hands sorted ones to the reducer.
class KeyFormat {
 public:
  KeyFormat(const Destinations& to, Reducer& reducer)
      : shift(BitsFor(to.count)), id_bits(BitsFor(to.bound)), to_(to), reducer_(reducer) {
    Require(shift + id_bits + BitsFor(to.groups) < 64,
            "an id and its position to fit 64 bits together");
  }

  // Here a window counts the ids of all the groups, and its rows are destinations.
  Window WindowOfGroups(int64_t first, int64_t end) const {
    return {first * to_.count, end * to_.count, first << id_bits,
            ((end - 1) << id_bits) + to_.bound};
  }

  // Calls visit(key) for each id in range among [begin, end), which lie within the window.
  template <typename Visit>
  void ForKeys(const Window& window, int64_t begin, int64_t end, const Visit& visit) const {
    const bool is_table = !to_.windows.empty();
    const uint64_t least = is_table ? window.first_row : 0;
    const uint64_t rows = is_table ? window.end_row - window.first_row : to_.bound;
    for (int64_t group = begin / to_.count; group * to_.count < end; ++group) {
      const int64_t first = std::max<int64_t>(begin - group * to_.count, 0);
      const int64_t last = std::min(end - group * to_.count, to_.count);
      const uint64_t base = static_cast<uint64_t>(group) << id_bits;
      to_.OfGroup(group).Visit([=, shift = shift](const auto* ids) {
        for (int64_t k = first; k < last; ++k) {
          if (const uint64_t id = ids[k]; id - least < rows) visit((base + id) << shift | k);
        }
      });
    }
  }

  // Reduces a window as one task. `keys` has room for twice its ids. False if it skipped one.
  bool ReduceWhole(const Window& window, uint64_t* keys) const {
    CheckSources(window.begin, window.end);
    uint64_t* next = keys;
    ForKeys(window, window.begin, window.end, [&next](uint64_t key) { *next++ = key; });
    Reduce(PieceOf(keys, next - keys, window.first_row, window.end_row, false));
    return next - keys == window.end - window.begin;
  }

  void CheckSources(int64_t begin, int64_t end) const {
    if (!to_.sources.data || begin == end) return;
    const bool all_in_range = AllInRange(to_.sources + begin, end - begin, to_.source_bound);
    for (int64_t i = begin; !all_in_range && i < end; ++i) {
      Require(InRange(to_.sources[i], to_.source_bound) ||
                  !InRange(to_.OfGroup(i / to_.count)[i % to_.count], to_.bound),
              "sources that name rows");
    }
  }

  // The first of [begin, end) whose destination is at least this one.
  const uint64_t* Find(const uint64_t* begin, const uint64_t* end, uint64_t destination) const {
    return std::lower_bound(begin, end, destination << shift);
  }

  // `keys` has room for as many again.
  Piece PieceOf(uint64_t* keys, int64_t count, uint64_t first, uint64_t end, bool sorts) const {
    sorts |= reducer_.traits.needs_sorting || first >> id_bits != (end - 1) >> id_bits;
    return {.first = first,
            .end = end,
            .keys = sorts ? SortKeys(keys, keys + count, count, shift, first, end - first) : keys,
            .count = count,
            .first_column = 0,
            .columns = reducer_.traits.width};
  }

  void Reduce(const Piece& piece) const {
    const uint64_t *keys = piece.keys, *const last = keys + piece.count;
    for (uint64_t first = piece.first; first < piece.end;) {
      const uint64_t group = first >> id_bits, base = group << id_bits;
      const uint64_t next = base + (uint64_t{1} << id_bits);
      const uint64_t* const end = next < piece.end ? Find(keys, last, next) : last;
      const int64_t first_row = first - base,
                    end_row = std::min<int64_t>(piece.end - base, to_.bound);
      if (first_row < end_row && (end > keys || reducer_.traits.row_cost > 0)) {
        reducer_.Reduce({.group = static_cast<int64_t>(group),
                         .first_row = first_row,
                         .end_row = end_row,
                         .keys = {.data = keys,
                                  .count = end - keys,
                                  .shift = shift,
                                  .id_mask = next - base - 1},
                         .first_column = piece.first_column,
                         .columns = piece.columns,
                         .keys_before = piece.keys_before});
      }
      keys = end;
      first = next;
    }
  }

  const int shift, id_bits;

 private:
  const Destinations& to_;
  Reducer& reducer_;
};

// For groups that each fit the cache and need no dividing: one loop, and no bins.
bool ReduceWholeGroups(const Workers& workers, const Destinations& to, Reducer& reducer,
                       int64_t group_cost) {
  const KeyFormat format(to, reducer);
  std::atomic<bool> all_valid = true;
  ParallelFor(workers, to.groups, GrainFor(group_cost), [&](int64_t group, int64_t end_group) {
    const Scratch<uint64_t> keys(2 * to.count);
    for (; group < end_group; ++group) {
      if (!format.ReduceWhole(format.WindowOfGroups(group, group + 1), keys.get()))
        all_valid = false;
    }
  });
  return all_valid;
}

// 1. Each chunk of ids deals its keys into bins, by the top bits of their destinations, within its
//    own part of the keys.
// 2. A heavy bin, if there is one, is sorted and cut into pieces.
// 3. Each other task gathers some bins from all the chunks, sorts them and reduces them. The pieces
//    of heavy bins are reduced beside those, the largest first.
// Only the planning of tasks is serial, and that depends on the numbers of chunks and bins alone.
class BinnedReduction {
 public:
  BinnedReduction(const Workers& workers, const KeyFormat& format, const Reducer::Traits& traits,
                  const Window& window, int64_t total_cost)
      : workers_(workers, total_cost / kChunkBytes),
        format_(format),
        traits_(traits),
        window_(window),
        ids_(window.end - window.begin),
        fair_cost_(CeilDiv(total_cost, workers_.threads())),
        task_cost_(CeilDiv(fair_cost_, kTasksPerThread)),
        chunks_(std::max(std::min(ids_ / kFewestChunkIds, workers_.threads()),
                         CeilDiv(ids_, kMostChunkIds))),
        keys_(ids_) {
    const int64_t tasks = std::max(CeilDiv(total_cost, task_cost_), CeilDiv(ids_, kMostCachedKeys));
    const int bin_bits = BitsFor(std::min(kBinsPerTask * tasks, kMostBins));
    const int64_t destinations = window.end_row - window.first_row;
    low_bits_ = std::max(BitsFor(destinations) - bin_bits, 0);
    bins_ = ((destinations - 1) >> low_bits_) + 1;
    bin_starts_ = Scratch<uint32_t>(chunks_ * (bins_ + 1));
    bin_cost_ = (total_cost - ids_ * key_cost()) / bins_;
  }

  bool Run() {
    ParallelForEach(workers_, chunks_, [&](int64_t chunk) { Deal(chunk); });
    std::vector<Task> tasks = PlanTasks();
    int64_t keys = 0;
    for (const Task& task : tasks) keys += task.count;
    if (std::any_of(tasks.begin(), tasks.end(), [](const Task& task) { return task.is_heavy; })) {
      RunHeavyFirst(tasks);
    } else {
      ParallelForEach(workers_, tasks.size(), [&](int64_t i) { RunTask(tasks[i]); });
    }
    return keys == ids_;
  }

 private:
  struct Task {
    int64_t first_bin, end_bin, count, keys_before;
    bool is_heavy;
    // What a heavy task leaves for the last loop.
    Scratch<uint64_t> keys{0};
    std::vector<Piece> pieces = {};
  };

  void RunHeavyFirst(std::vector<Task>& tasks) const {
    // Tasks that run at once are far apart, so that no two fault on the same huge page.
    const int64_t threads = workers_.threads(), count = tasks.size();
    const int64_t stripe = CeilDiv(count, threads);
    std::vector<Task*> order;
    for (int64_t first = 0; first < stripe; ++first) {
      for (int64_t i = first; i < count; i += stripe) order.push_back(&tasks[i]);
    }
    const auto is_heavy = [](const Task* task) { return task->is_heavy; };
    const int64_t heavy =
        std::stable_partition(order.begin(), order.end(), is_heavy) - order.begin();
    // Threads that have no heavy bin to sort take an ordinary task meanwhile.
    const int64_t early = std::min(std::max(heavy, threads), count);
    ParallelForEach(workers_, early, [&](int64_t i) { RunTask(*order[i]); });

    std::vector<Piece> pieces;
    for (const Task& task : tasks)
      pieces.insert(pieces.end(), task.pieces.begin(), task.pieces.end());
    std::sort(pieces.begin(), pieces.end(),
              [](const Piece& a, const Piece& b) { return a.count > b.count; });
    std::atomic<size_t> next = 0;
    ParallelForEach(workers_, pieces.size() + count - early, [&](int64_t) {
      const size_t i = next++;
      i < pieces.size() ? format_.Reduce(pieces[i]) : RunTask(*order[early + i - pieces.size()]);
    });
  }

  int64_t ChunkStart(int64_t chunk) const {
    return ids_ / chunks_ * chunk + std::min(chunk, ids_ % chunks_);
  }
  uint32_t* BinStarts(int64_t chunk) const { return &bin_starts_[chunk * (bins_ + 1)]; }
  int64_t key_cost() const { return traits_.key_cost + kSegmentKeyCost; }

  void Deal(int64_t chunk) const {
    const int64_t begin = window_.begin + ChunkStart(chunk),
                  end = window_.begin + ChunkStart(chunk + 1);
    const int low = format_.shift + low_bits_;
    const uint64_t least = static_cast<uint64_t>(window_.first_row) << format_.shift;
    format_.CheckSources(begin, end);
    uint32_t slots[kMostBins + 1] = {};
    format_.ForKeys(window_, begin, end,
                    [&slots, low, least](uint64_t key) { ++slots[(key - least) >> low]; });
    for (int64_t bin = 0, next = 0; bin <= bins_; ++bin) next += std::exchange(slots[bin], next);
    std::copy_n(slots, bins_ + 1, BinStarts(chunk));
    format_.ForKeys(window_, begin, end,
                    [&slots, low, least, keys = &keys_[ChunkStart(chunk)]](uint64_t key) {
                      keys[slots[(key - least) >> low]++] = key;
                    });
  }

  std::vector<Task> PlanTasks() const {
    std::vector<int64_t> starts(bins_ + 1);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const uint32_t* const own = BinStarts(chunk);
      for (size_t bin = 0; bin < starts.size(); ++bin) starts[bin] += own[bin];
    }
    const auto count = [&](int64_t first, int64_t end) { return starts[end] - starts[first]; };
    const auto cost = [&](int64_t first, int64_t end) {
      return count(first, end) * key_cost() + (end - first) * bin_cost_;
    };
    std::vector<Task> tasks;
    for (int64_t first = 0, end; first < bins_; first = end) {
      end = first + 1;
      const bool is_heavy =
          workers_.threads() > 1 && count(first, end) * key_cost() > 3 * task_cost_;
      while (end < bins_ && cost(first, end + 1) <= task_cost_ &&
             count(first, end + 1) <= kMostCachedKeys)
        ++end;
      tasks.push_back({.first_bin = first,
                       .end_bin = end,
                       .count = count(first, end),
                       .keys_before = starts[first],
                       .is_heavy = is_heavy});
    }
    return tasks;
  }

  void RunTask(Task& task) const {
    Scratch<uint64_t> keys(2 * task.count);
    uint64_t* next = keys.get();
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const uint64_t* const own = &keys_[ChunkStart(chunk)];
      next = std::copy(own + BinStarts(chunk)[task.first_bin], own + BinStarts(chunk)[task.end_bin],
                       next);
    }
    const uint64_t first = window_.first_row + (task.first_bin << low_bits_);
    const uint64_t end = std::min(window_.first_row + (task.end_bin << low_bits_), window_.end_row);
    Piece whole = format_.PieceOf(keys.get(), task.count, first, end, task.is_heavy);
    whole.keys_before = task.keys_before;
    if (!task.is_heavy) return format_.Reduce(whole);
    task.pieces = Cut(whole);
    task.keys = std::move(keys);
  }

  // Into pieces of about a task's cost, between ids. An id that costs more is a piece by itself.
  std::vector<Piece> Cut(Piece rest) const {
    const int64_t target = CeilDiv(task_cost_, key_cost());
    std::vector<Piece> pieces;
    const auto take_until = [&](uint64_t destination) {
      Piece piece = rest;
      piece.end = rest.first = destination;
      rest.keys = format_.Find(rest.keys, rest.keys + rest.count, destination);
      piece.count = rest.keys - piece.keys;
      rest.count -= piece.count;
      rest.keys_before += piece.count;
      return piece;
    };
    while (rest.count > target) {
      const uint64_t straddling = rest.keys[target] >> format_.shift;
      if (straddling > rest.first) {
        pieces.push_back(take_until(straddling));
      } else {
        DivideRow(take_until(straddling + 1), pieces);
      }
    }
    if (rest.first < rest.end) pieces.push_back(rest);
    return pieces;
  }

  // Every sharer reads all of the row's keys, so there are no more of them than balance needs.
  void DivideRow(Piece row, std::vector<Piece>& pieces) const {
    const int64_t width = traits_.width, step = traits_.column_step;
    const int64_t sharers = CeilDiv(2 * row.count * traits_.key_cost, fair_cost_);
    if (step == 0 || sharers <= 1 || width <= step) return pieces.push_back(row);
    const int64_t columns = CeilDiv(width, sharers * step) * step;
    for (; row.first_column < width; row.first_column += columns) {
      row.columns = std::min(columns, width - row.first_column);
      pieces.push_back(row);
    }
  }

  const FewerWorkers workers_;
  const KeyFormat& format_;
  const Reducer::Traits traits_;
  const Window window_;
  const int64_t ids_;
  const int64_t fair_cost_, task_cost_;  // The costs of one thread's work, and of one task.
  const int64_t chunks_;
  const Scratch<uint64_t> keys_;
  int low_bits_;  // A destination has this many bits below those of its bin.
  int64_t bins_, bin_cost_;
  Scratch<uint32_t> bin_starts_{0};  // [chunks, bins + 1], each within its chunk's keys.
};

// Tables share no row, so most are a task each, with no bins. The few large ones are divided.
bool ReduceTables(const Workers& workers, const Destinations& to, Reducer& reducer) {
  const KeyFormat format(to, reducer);
  const int64_t key_cost = reducer.traits.key_cost + kSegmentKeyCost;
  const int64_t share = std::max(to.count / (2 * workers.threads()), 2 * kChunkBytes / key_cost);
  std::vector<Window> whole;
  std::atomic<bool> all_valid = true;
  for (const Window& window : to.windows) {
    const int64_t count = window.end - window.begin;
    if (window.first_row == window.end_row) {
      if (count > 0) all_valid = false;
    } else if (count <= std::min(share, kMostUndividedKeys)) {
      whole.push_back(window);
    } else if (!BinnedReduction(workers, format, reducer.traits, window, count * key_cost).Run()) {
      all_valid = false;
    }
  }
  // The costliest go first. A table with few rows has few to step, which is most of the cost.
  const auto cost = [](const Window& w) {
    return w.end - w.begin + 4 * std::min(w.end - w.begin, (w.end_row - w.first_row) / 2);
  };
  std::sort(whole.begin(), whole.end(),
            [&](const Window& a, const Window& b) { return cost(a) > cost(b); });
  std::atomic<size_t> next = 0;
  ParallelForEach(FewerWorkers(workers, to.count * key_cost / kChunkBytes), whole.size(),
                  [&](int64_t) {
                    const Window& window = whole[next++];
                    const Scratch<uint64_t> keys(2 * (window.end - window.begin));
                    if (!format.ReduceWhole(window, keys.get())) all_valid = false;
                  });
  return all_valid;
}

}  // namespace

bool ReduceSegments(const Workers& workers, const Destinations& to, Reducer& reducer) {
  const bool has_ids = to.groups > 0 && to.count > 0;
  if (to.groups == 0 || to.bound == 0) return !has_ids;
  const Reducer::Traits& traits = reducer.traits;
  if (!has_ids) {
    for (int64_t group = 0; traits.row_cost > 0 && group < to.groups; ++group) {
      reducer.Reduce({.group = group,
                      .first_row = 0,
                      .end_row = to.bound,
                      .keys = {},
                      .first_column = 0,
                      .columns = traits.width});
    }
    return true;
  }
  if (!to.windows.empty()) return ReduceTables(workers, to, reducer);
  const int64_t group_cost =
      to.count * (traits.key_cost + kSegmentKeyCost) + to.bound * traits.row_cost;
  const bool is_balanced = workers.threads() == 1 || group_cost < 2 * kChunkBytes ||
                           to.groups >= kTasksPerThread * workers.threads();
  if (is_balanced && to.count <= kMostCachedKeys)
    return ReduceWholeGroups(workers, to, reducer, group_cost);
  const KeyFormat format(to, reducer);
  return BinnedReduction(workers, format, traits, format.WindowOfGroups(0, to.groups),
                         to.groups * group_cost)
      .Run();
}

}  // namespace jax_aclnn
