// embedding_bag. aclnn sees no skipped id and no empty bag, whose treatment it leaves open.
#include "args/bag.h"

#include <cmath>
#include <cstring>

#include "ascend/handlers.h"
#include "ascend/runtime/device.h"
#include "ascend/selection.h"
#include "host/halves.h"
#include "host/memory.h"
#include "host/offsets.h"

namespace jax_aclnn::ascend {
namespace {

// The ids that count, in the bags that have any.
struct Members {
  Members(const HostCall& call, const BagArgs& op) : bags{{}, op.width} {
    const BagOffsets offsets(call.workers(), op);
    const Index index(op.index);
    offsets.CheckIds(index);
    for (int64_t list = 0; list < op.lists; ++list) {
      const int64_t first_row = list / (op.lists / op.groups) * op.bound;
      for (int64_t bag = 0; bag < op.bags; ++bag) {
        const size_t start = targets.size();
        for (int64_t i = offsets.Start(list, bag); i < offsets.Start(list, bag + 1); ++i) {
          const int64_t id = index.ids()[i];
          if (!InRange(id, op.bound) || id == op.padding) continue;
          targets.push_back(first_row + id);
          if (op.weights) weights.push_back(reinterpret_cast<const float*>(op.weights)[i]);
        }
        if (targets.size() == start) continue;
        starts.push_back(start);
        bags.numbers.push_back(list * op.bags + bag);
      }
    }
  }

  std::vector<int64_t> targets;
  std::vector<float> weights;
  std::vector<int32_t> starts;
  Rows bags;
};

// aclnn does not say what its maximum makes of a NaN.
void LetNansWin(const BagArgs& op, const Members& members, const Selection& named) {
  const int64_t bytes = op.table.element_bytes();
  const auto cell = [&](const Buffer& buffer, int64_t row, int64_t column) {
    return buffer.data + (row * op.width + column) * bytes;
  };
  std::vector<std::vector<int64_t>> columns(named.slots);
  std::vector<float> row(op.width);
  for (int64_t slot = 0; slot < named.slots; ++slot) {
    const char* stored = cell(op.table, named.rows.numbers[slot], 0);
    if (IsHalf(op.table.dtype)) {
      HalvesToFloats(op.table.dtype, row.data(), stored, op.width);
    } else {
      std::memcpy(row.data(), stored, op.width * bytes);
    }
    for (int64_t column = 0; column < op.width; ++column) {
      if (std::isnan(row[column])) columns[slot].push_back(column);
    }
  }
  for (int64_t k = 0, bag = 0; k < named.count; ++k) {
    bag += bag + 1 < std::ssize(members.starts) && k == members.starts[bag + 1];
    for (const int64_t column : columns[named.ids[k]]) {
      std::memcpy(cell(op.pooled, members.bags.numbers[bag], column),
                  cell(op.table, members.targets[k], column), bytes);
    }
  }
}

// Most chips keep a launch's offsets in on-chip memory, and do not notice when they overflow it.
// The limit is undocumented, and probably near 900,000 bags.
constexpr int64_t kMostBagsPerLaunch = 1 << 17;

template <typename T>
std::vector<T> PartOfList(const std::vector<T>& list, int64_t begin, int64_t end) {
  return {list.begin() + begin, list.begin() + end};
}

void Pool(Staging& staging, const BagArgs& op, const Members& members, const Selection& named) {
  Queue& queue = staging.queue;
  const auto unread = [&](Dims dims) { return queue.Tensor(queue.Allocate(Dtype::kInt32, dims)); };
  // No value is known to mean "no padding", so the padding row is a spare one after the others.
  const DeviceArray table =
      staging.Upload(op.table, named.rows, Dtype::kFloat32, {named.slots + 1, op.width});
  const int64_t mode = op.mode == BagMode::kSum ? 0 : op.mode == BagMode::kMean ? 1 : 2;
  const int64_t total = std::ssize(members.starts);
  for (int64_t first = 0; first < total; first += kMostBagsPerLaunch) {
    const int64_t last = std::min(first + kMostBagsPerLaunch, total), bags = last - first;
    const int64_t begin = members.starts[first];
    const int64_t end = last < total ? members.starts[last] : named.count;
    std::vector<int32_t> own_starts = PartOfList(members.starts, first, last);
    for (int32_t& start : own_starts) start -= begin;
    aclTensor* ids = queue.Tensor(staging.Upload(PartOfList(named.ids, begin, end), {end - begin}));
    aclTensor* starts = queue.Tensor(staging.Upload(own_starts, {bags}));
    aclTensor* weights = op.weights
                             ? queue.Tensor(staging.Upload(PartOfList(members.weights, begin, end)))
                             : nullptr;
    const DeviceArray pooled = queue.Allocate(Dtype::kFloat32, {bags, op.width});
    const Dims winners =
        op.mode == BagMode::kMax ? pooled.dims : Dims{staging.family == Family::k950 ? 0 : bags};
    queue.Launch(queue.cann.aclnnEmbeddingBag, queue.Tensor(table), ids, starts,
                 /*scaleGradByFreq=*/false, mode, /*sparse=*/false, weights,
                 /*includeLastOffset=*/false, /*paddingIdx=*/named.slots, queue.Tensor(pooled),
                 unread({end - begin}), unread({bags}), unread(winners));
    staging.Download(pooled, op.pooled, {PartOfList(members.bags.numbers, first, last), op.width});
  }
}

}  // namespace

void EmbeddingBag(const HostCall& call) {
  const BagArgs op = BagArgs::OfEmbeddingBag(call);
  Require(Widened(op.table.dtype) == Dtype::kFloat32, "float32 or a half type");
  Require(op.mode != BagMode::kArgmax && op.mode != BagMode::kPick, "a sum, a mean or a maximum");
  const Members members(call, op);
  Initialize(call.workers(), op.pooled, std::nullopt);
  if (members.targets.empty() || op.width == 0) return;
  const Selection named(members.targets, op.width);
  OnDevice([&](Staging& staging) { Pool(staging, op, members, named); });
  if (op.mode == BagMode::kMax) LetNansWin(op, members, named);
}

}  // namespace jax_aclnn::ascend
