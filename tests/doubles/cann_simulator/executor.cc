// Executors: made by phase 1, queued and freed by phase 2.
#include <algorithm>

#include "two_phase.h"

namespace cannsim {
namespace {

// Grows with the problem, so that a workspace kept from a smaller call does not do.
uint64_t workspace_for(const Plan& plan) {
  if (!plan.run || !plan.needs_workspace) return 0;
  if (plan.fixed_workspace) return plan.fixed_workspace;
  uint64_t size = 1000;
  for (const Tensor& tensor : plan.writes) size += count(tensor.shape) / 8;
  return size;
}

bool is_live_descriptor(Handle handle) {
  const State& sim = state();
  return sim.tensors.contains(handle) || sim.scalars.contains(handle) ||
         sim.int_arrays.contains(handle) || sim.tensor_lists.contains(handle);
}

Executor& find_executor(Handle handle, int status_for_null) {
  require(handle, status_for_null, "executor is null");
  const auto found = state().executors.find(handle);
  insist(found != state().executors.end(), kNnInner, "the executor was already run or destroyed");
  return found->second;
}

Executor consume_executor(Handle handle) {
  Executor executor = find_executor(handle, kNnNullptr);
  if (!executor.repeatable) state().executors.erase(handle);
  return executor;
}

std::vector<Range> memory_of(const std::vector<Tensor>& tensors, Range workspace) {
  std::vector<Range> ranges;
  for (const Tensor& tensor : tensors) {
    if (is_empty(tensor)) continue;
    ranges.push_back(extent(tensor));
    expect(!ranges.back().overlaps(workspace), "the workspace overlaps a tensor");
  }
  return ranges;
}

// Like a real kernel, the task finds out about bad memory only when it runs.
void run_on_device(const Plan& plan, Range workspace) {
  for (const auto* tensors : {&plan.reads, &plan.writes}) {
    for (const Tensor& tensor : *tensors) {
      insist(is_empty(tensor) || tensor.data >= kFirstAddress, kRtVectorCoreFault,
             "tensorData is not device memory");
      require(tensor.data % 32 == 0, kRtVectorCoreFault, "tensorData is not 32-byte aligned");
    }
  }
  if (workspace.size) spoil(workspace);
  plan.run();
}

void launch(const Executor& executor, Range workspace, Handle stream_handle) {
  insist(executor.op == state().function, kNnInner, "the executor belongs to another op");
  expect(executor.thread == thread_id(), "phase 1 ran on another thread");
  expect(std::all_of(executor.descriptors.begin(), executor.descriptors.end(), is_live_descriptor),
         "a descriptor was destroyed before phase 2");
  require(workspace.start || workspace.size == 0, kNnNullptr, "workspace is null");
  expect(workspace.size || !workspace.start, "a workspace of size 0 must be null");
  insist(workspace.size >= executor.workspace_size, kNnInvalid, "the workspace is too small");
  insist(workspace.size == 0 || (workspace.start >= kFirstAddress && find_allocation(workspace)),
         kNnInvalid, "the workspace is not inside one live device allocation");
  expect(workspace.start % 64 == 0, "the workspace is not 64-byte aligned");

  Stream* stream = nullptr;
  try {
    stream = &find_stream(stream_handle);
  } catch (const Failure& failure) {
    throw Failure{kNnRuntime, failure.message};
  }
  healthy_device();
  const Plan& plan = executor.plan;
  if (!plan.run) return;
  require(plan.has_kernel, kNnNoKernel, "this chip has no kernel for the dtype");

  workspace.size = executor.workspace_size;
  Task task{state().function, memory_of(plan.reads, workspace), memory_of(plan.writes, workspace),
            [=] { run_on_device(plan, workspace); }};
  if (workspace.size) task.writes.push_back(workspace);
  stream->queue.push_back(std::move(task));
  state().records.unordered_sums += plan.unordered;
  state().records.scatter_scans += plan.scans;
}

}  // namespace

std::string op_of_phase1() {
  const std::string function = state().function;
  return function.substr(0, function.size() - std::strlen("GetWorkspaceSize"));
}

void make_executor(Plan plan, uint64_t* workspace_size, Handle* executor) {
  for (const Tensor& tensor : plan.writes) {
    expect(extent(tensor).size >= count(tensor.shape) * item_size(tensor.dtype),
           "elements of an output share memory");
  }
  *workspace_size = workspace_for(plan);
  *executor = new_handle();
  state().executors.emplace(*executor, Executor{op_of_phase1(), std::move(plan), *workspace_size,
                                                state().descriptors, thread_id()});
}

int phase2(const char* symbol, Address workspace, uint64_t size, Handle executor, Handle stream) {
  return call(
      symbol, [&] { launch(consume_executor(executor), {workspace, size}, stream); },
      [&] { consume_executor(executor); });
}

extern "C" int cannsim_aclSetAclOpExecutorRepeatable(Handle handle) {
  return call(__func__, [&] {
    Executor& executor = find_executor(handle, kNnInnerNullptr);
    for (const Tensor& input : executor.plan.reads) {
      for (const Tensor& output : executor.plan.writes) {
        require(extent(input).start != extent(output).start, kNnInner,
                "an in-place plan cannot be repeated");
      }
    }
    executor.repeatable = true;
  });
}

extern "C" int cannsim_aclDestroyAclOpExecutor(Handle handle) {
  return releasing_call(__func__, [&] {
    find_executor(handle, kNnInnerNullptr);
    state().executors.erase(handle);
  });
}

}  // namespace cannsim
