// embedding and index_add, which transpose into each other.
#include "ops/rows.h"

#include <atomic>

#include "cpu/handlers.h"
#include "cpu/memory.h"
#include "cpu/row_sum.h"
#include "cpu/simd.h"

namespace jax_aclnn::cpu {

void Embedding(const Call& call) {
  const Rows rows = Rows::OfEmbedding(call);
  if (rows.values.size() == 0) return rows.index.Check();
  const int64_t row_bytes = rows.width * rows.table.element_bytes();
  const bool stream = PrepareResult(rows.values);
  std::atomic<bool> all_valid = true;
  const int64_t grain = GrainFor(row_bytes + std::max(row_bytes, kCacheLineBytes / 4));
  ParallelFor(call.workers(), rows.groups * rows.count, grain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t group = begin / rows.count, first = begin % rows.count;
      const int64_t count = std::min(rows.count - first, end - begin);
      const RowTake job = {rows.values.data + begin * row_bytes,
                           rows.table.data + group * rows.bound * row_bytes,
                           rows.IdsOfGroup(group) + first,
                           count,
                           rows.bound,
                           row_bytes,
                           stream};
      if (!ActiveKernels().take_rows(job)) all_valid = false;
      begin += count;
    }
  });
  if (!all_valid) rows.index.Check();
}

void IndexAdd(const Call& call) {
  const Rows rows = Rows::OfIndexAdd(call);
  Initialize(call.workers(), rows.table, rows.initial);
  if (rows.values.size() == 0 || rows.bound == 0) return rows.index.Check();
  const Dtype dtype = rows.table.dtype;
  const int64_t row_bytes = rows.width * SizeOf(dtype);
  const int64_t group_bytes = rows.values.bytes() / rows.groups;
  const auto add_group = [&](const Workers& workers, int64_t group) {
    const Terms terms = {rows.values.dtype, rows.values.data + group * group_bytes, rows.width};
    return AddToRows(workers, {dtype, rows.table.data + group * rows.bound * row_bytes, rows.bound,
                               rows.IdsOfGroup(group), rows.count, terms});
  };
  if (!AllGroups(call.workers(), rows.groups, 3 * group_bytes, add_group)) {
    rows.index.Check();
  }
}

}  // namespace jax_aclnn::cpu
