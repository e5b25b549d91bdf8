#include "ascend/runtime/queue.h"

#include <functional>
#include <numeric>

namespace jax_aclnn::ascend {
namespace {

aclDataType ToAcl(Dtype dtype) {
  constexpr aclDataType kInOrderOfDtype[] = {ACL_BOOL,   ACL_INT8,      ACL_INT16,     ACL_INT32,
                                             ACL_INT64,  ACL_UINT8,     ACL_UINT16,    ACL_UINT32,
                                             ACL_UINT64, ACL_FLOAT16,   ACL_BF16,      ACL_FLOAT,
                                             ACL_DOUBLE, ACL_COMPLEX64, ACL_COMPLEX128};
  return kInOrderOfDtype[static_cast<int>(dtype)];
}

}  // namespace

int64_t DeviceArray::size() const {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}

DeviceArray Queue::Allocate(Dtype dtype, Dims dims) {
  DeviceArray array = {nullptr, dtype, std::move(dims)};
  array.data = pool_.Lend(array.bytes(), handles_);
  return array;
}

aclTensor* Queue::CreateTensor(const DeviceArray& array) const {
  const Dims& dims = array.dims;
  Dims strides(dims.size());
  std::exclusive_scan(dims.rbegin(), dims.rend(), strides.rbegin(), int64_t{1},
                      std::multiplies<>());
  const Dims storage = array.offset == 0 ? dims : Dims{array.offset + array.size()};
  return cann.aclCreateTensor(dims.data(), dims.size(), ToAcl(array.dtype), strides.data(),
                              array.offset, ACL_FORMAT_ND, storage.data(), storage.size(),
                              array.data);
}

aclTensor* Queue::Tensor(const DeviceArray& array) {
  return handles_.Own(CreateTensor(array), cann.aclDestroyTensor);
}

aclTensorList* Queue::TensorList(const std::vector<DeviceArray>& arrays) {
  Owner members;
  std::vector<const aclTensor*> tensors;
  for (const DeviceArray& array : arrays) {
    tensors.push_back(members.Own(CreateTensor(array), cann.aclDestroyTensor));
  }
  aclTensorList* list = cann.aclCreateTensorList(tensors.data(), tensors.size());
  members.Disown();  // A list destroys its members.
  return handles_.Own(list, cann.aclDestroyTensorList);
}

aclScalar* Queue::Scalar(const void* value, Dtype dtype) {
  return handles_.Own(cann.aclCreateScalar(const_cast<void*>(value), ToAcl(dtype)),
                      cann.aclDestroyScalar);
}

aclIntArray* Queue::IntArray(const Dims& values) {
  return handles_.Own(cann.aclCreateIntArray(values.data(), values.size()),
                      cann.aclDestroyIntArray);
}

// Our context's flag is always on, but CANN 9 reads that of the process, which torch_npu keeps
// resetting to its own level. So it is put back. IndexAdd is ordered only at a level of exactly 1.
void Queue::AskForDeterminism(Owner& owner) const {
  if (!cann.aclrtGetSysParamOpt.exists() || !cann.aclrtSetSysParamOpt.exists()) return;
  Tolerating(kNotSupported, [&] {
    int64_t level = 0;
    Tolerating(kNeverSet, [&] { cann.aclrtGetSysParamOpt(ACL_OPT_DETERMINISTIC, &level); });
    if (level == 1) return;
    cann.aclrtSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1);
    owner.OnRelease([this, level] { cann.aclrtSetSysParamOpt(ACL_OPT_DETERMINISTIC, level); });
  });
}

void Queue::Enqueue(const Function<LaunchPhase>& launch, uint64_t workspace_bytes,
                    aclOpExecutor* executor) {
  Owner until_launch;
  until_launch.Own(executor, cann.aclDestroyAclOpExecutor);
  void* workspace = workspace_bytes ? pool_.Lend(workspace_bytes, handles_) : nullptr;
  // A launch that fails may still have queued some of its kernels, and it frees the executor too.
  running_.Own(stream_, cann.aclrtSynchronizeStream);
  until_launch.Disown();
  launch(workspace, workspace_bytes, executor, stream_);
}

void Queue::Finish() {
  Synchronize();
  handles_.ReleaseAll();
}

}  // namespace jax_aclnn::ascend
