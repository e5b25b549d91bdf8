// embedding and index_add, which transpose into each other, and index_copy.
#include "args/embedding.h"

#include <atomic>
#include <cstring>

#include "cpu/handlers.h"
#include "cpu/row_writes.h"
#include "cpu/simd.h"
#include "host/index.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

template <typename Write>
void WriteRows(const Workers& workers, const EmbeddingArgs& op, const Write& write) {
  const Index index(op.index);
  if (op.values.size() == 0 || op.bound == 0) {
    Initialize(workers, op.table, op.initial);
    return index.Check();
  }
  const RowWrite job = {
      .table = op.table,
      .initial = op.initial,
      .to = {.ids = index.ids(),
             .groups = op.groups,
             .count = op.count,
             .bound = op.bound,
             .group_starts = &op.group_starts},
      .terms = {.dtype = op.values.dtype, .rows = op.values.data, .width = op.width},
      .rows_per_group = op.count};
  if (!write(workers, job)) index.Check(workers);
}

void FillSkippedRows(const RowTake& job, const Buffer& fill) {
  for (int64_t k = 0; k < job.count; ++k) {
    if (InRange(job.ids[k], job.bound)) continue;
    for (int64_t at = 0; at < job.row_bytes; at += fill.element_bytes())
      std::memcpy(job.to + k * job.row_bytes + at, fill.data, fill.element_bytes());
  }
}

}  // namespace

void Embedding(const HostCall& call) {
  const EmbeddingArgs op = EmbeddingArgs::OfEmbedding(call);
  const Index index(op.index);
  if (op.values.size() == 0) return index.Check();
  const int64_t row_bytes = op.width * op.table.element_bytes();
  const bool stream = PrepareResult(op.values);
  std::atomic<bool> all_valid = true;
  const int64_t grain = GrainFor(row_bytes + std::max(row_bytes, kCacheLineBytes / 4));
  ParallelFor(call.workers(), op.groups * op.count, grain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t group = begin / op.count, first = begin % op.count;
      const int64_t count = std::min(op.count - first, end - begin);
      const RowTake job = {.to = op.values.data + begin * row_bytes,
                           .table = op.table.data + group * op.bound * row_bytes,
                           .ids = index.ids() + (op.group_starts.At(group)[0] + first),
                           .pads = index.pads() && !op.fill,
                           .count = count,
                           .bound = op.bound,
                           .row_bytes = row_bytes,
                           .stream = stream};
      if (!ActiveKernels().take_rows(job)) {
        all_valid = false;
        if (op.fill) FillSkippedRows(job, *op.fill);
      }
      begin += count;
    }
  });
  if (!all_valid) index.Check(call.workers());
}

void IndexAdd(const HostCall& call) {
  WriteRows(call.workers(), EmbeddingArgs::OfIndexAdd(call), AddToRows);
}

void IndexCopy(const HostCall& call) {
  WriteRows(call.workers(), EmbeddingArgs::OfIndexCopy(call), CopyToRows);
}

}  // namespace jax_aclnn::cpu
