// split and concatenate, which transpose into each other.
#include "args/split.h"

#include <algorithm>
#include <vector>

#include "cpu/handlers.h"
#include "cpu/simd.h"
#include "host/memory.h"

namespace jax_aclnn::cpu {
namespace {

// Every piece takes its part of a block of the whole while the block is in the first-level cache.
constexpr int64_t kBlockBytes = 16 << 10;
// Shorter runs would leave cache lines partly written, which streaming stores make very slow.
constexpr int64_t kFewestStreamedBytes = 512;

void CopyPieces(const Workers& workers, const SplitArgs& op, bool into_pieces) {
  const Buffer& whole = op.whole;
  if (whole.size() == 0) return;
  const int64_t rows = whole.Count(0, op.axis), row_bytes = whole.bytes() / rows;
  std::vector<int64_t> ends;  // Each piece ends here within a row.
  for (const Buffer& piece : op.pieces) {
    ends.push_back((ends.empty() ? 0 : ends.back()) + piece.bytes() / rows);
    if (into_pieces) PrepareResult(piece);
  }
  const bool stream = into_pieces ? IsWorthStreaming(whole.bytes()) : PrepareResult(whole);

  // A block is several whole rows, or part of one.
  const int64_t block_rows = std::max<int64_t>(kBlockBytes / row_bytes, 1);
  const int64_t blocks_across = CeilDiv(row_bytes, kBlockBytes);
  const auto copy_block = [&](int64_t row, int64_t left) {
    const int64_t height = std::min(block_rows, rows - row);
    const int64_t right = std::min(left + kBlockBytes, row_bytes);
    for (size_t i = std::upper_bound(ends.begin(), ends.end(), left) - ends.begin(); left < right;
         ++i) {
      const int64_t start = i == 0 ? 0 : ends[i - 1], piece_row_bytes = ends[i] - start;
      const int64_t bytes = std::min(ends[i], right) - left;
      if (bytes == 0) continue;
      char* const in_piece = op.pieces[i].data + row * piece_row_bytes + (left - start);
      char* const in_whole = whole.data + row * row_bytes + left;
      ActiveKernels().copy_rows({.to = into_pieces ? in_piece : in_whole,
                                 .from = into_pieces ? in_whole : in_piece,
                                 .rows = height,
                                 .row_bytes = bytes,
                                 .to_stride_bytes = into_pieces ? piece_row_bytes : row_bytes,
                                 .from_stride_bytes = into_pieces ? row_bytes : piece_row_bytes,
                                 .stream = stream && bytes >= kFewestStreamedBytes});
      left += bytes;
    }
  };
  ParallelFor(workers, CeilDiv(rows, block_rows) * blocks_across, GrainFor(kBlockBytes),
              [&](int64_t begin, int64_t end) {
                for (int64_t block = begin; block < end; ++block) {
                  copy_block(block / blocks_across * block_rows,
                             block % blocks_across * kBlockBytes);
                }
              });
}

}  // namespace

void Split(const HostCall& call) { CopyPieces(call.workers(), SplitArgs::OfSplit(call), true); }

void Concatenate(const HostCall& call) {
  CopyPieces(call.workers(), SplitArgs::OfConcatenate(call), false);
}

}  // namespace jax_aclnn::cpu
