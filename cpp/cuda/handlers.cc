#include "cuda/handlers.h"

#include <algorithm>
#include <vector>

#include "cuda/driver.h"
#include "cuda/program.h"
#include "host/report.h"

namespace jax_aclnn::cuda {
namespace {

constexpr int64_t kMostBlocksOnX = (int64_t{1} << 31) - 1, kMostBlocksOnYAndZ = 65535;

unsigned Blocks(int64_t count, int64_t per_block, int64_t most) {
  return std::min((count + per_block - 1) / per_block, most);
}

// `copy` must outlive the result.
Buffer OnHost(const Buffer& buffer, std::vector<char>& copy, const Stream& stream) {
  copy.resize(buffer.bytes());
  stream.Read(copy.data(), buffer.data, buffer.bytes());
  return {.data = copy.data(), .dtype = buffer.dtype, .dims = buffer.dims, .rank = buffer.rank};
}

void* KernelOf(const DeviceCall& call, const Stream& stream, bool is_aligned) {
  return stream.Kernel({call.Integer("kernel"), is_aligned},
                       [&] { return SourceOf(call, is_aligned); });
}

// XLA's dynamic-slice fusion has been known to ignore that a result overwrites an operand.
void CopyUnaliased(const DeviceCall& call, const Stream& stream) {
  for (const std::string_view name : Words(call.Text("results"))) {
    const Buffer result = call.Result(name);
    const std::optional<Buffer> operand = call.OptionalOperand(name);
    if (!operand || operand->data == result.data) continue;
    Require(SameType(*operand, result), "a result like the operand that it overwrites");
    stream.Copy(result.data, operand->data, result.bytes());
  }
}

}  // namespace

void Load(const DeviceCall& call) {
  const Stream stream(call.stream());
  KernelOf(call, stream, /*is_aligned=*/true);
  if (!call.Text("packed").empty()) KernelOf(call, stream, /*is_aligned=*/false);
}

void Launch(const DeviceCall& call) {
  const int64_t groups = call.Integer("groups"), items = call.Integer("items"),
                chunks = call.Integer("chunks");
  Require(groups > 0 && items > 0 && chunks > 0, "some work to launch");
  // A wide row is cut into equal parts, so that few threads of a block are idle.
  const int64_t parts = (chunks + kBlockThreads - 1) / kBlockThreads;
  const unsigned across = (chunks + parts - 1) / parts, down = kBlockThreads / across;
  const Stream stream(call.stream());
  CopyUnaliased(call, stream);
  std::vector<int64_t> words = ArgumentsOf(call);
  std::vector<void*> arguments;
  for (int64_t& word : words) arguments.push_back(&word);
  stream.Launch(KernelOf(call, stream, IsAligned(call)),
                {Blocks(items, down, kMostBlocksOnX), Blocks(chunks, across, kMostBlocksOnYAndZ),
                 Blocks(groups, 1, kMostBlocksOnYAndZ)},
                {across, down, 1}, arguments.data());
}

void Report(const DeviceCall& call) {
  Finding finding(call);
  const Stream stream(call.stream());
  stream.Clear(finding.zero.data, finding.zero.bytes());
  std::vector<char> place, value;
  finding.place = OnHost(finding.place, place, stream);
  if (!finding.IsFault()) return;
  finding.value = OnHost(finding.value, value, stream);
  finding.Throw();
}

}  // namespace jax_aclnn::cuda
