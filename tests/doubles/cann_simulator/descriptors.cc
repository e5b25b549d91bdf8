// Tensors, scalars, integer arrays and tensor lists.
#include <algorithm>

#include "two_phase.h"

namespace cannsim {
namespace {

constexpr int kFormatNd = 2;

template <class T>
const T& find_descriptor(const std::map<Handle, T>& live, Handle handle) {
  require(handle, kNnNullptr, "an argument is null");
  const auto found = live.find(handle);
  insist(found != live.end(), kNnInvalid, "an argument is not a live descriptor of its kind");
  state().descriptors.push_back(handle);
  return found->second;
}

template <class T, class Make>
Handle create_descriptor(const char* symbol, std::map<Handle, T>& live, Make make) {
  Handle handle = 0;
  call(symbol, [&] {
    T descriptor = make();
    live.emplace(handle = new_handle(), std::move(descriptor));
  });
  return handle;
}

template <class T>
void destroy_descriptor(std::map<Handle, T>& live, Handle handle) {
  expect(!handle || live.erase(handle), "destroyed twice, or never created");
}

Shape read_dims(const int64_t* values, uint64_t size) {
  require(values || size == 0, kNnNullptr, "dims are null");
  const Shape dims(values, values + size);
  insist(std::all_of(dims.begin(), dims.end(), [](int64_t dim) { return dim >= 0; }), kNnInvalid,
         "a dim or stride is negative");
  return dims;
}

}  // namespace

const Tensor& find_tensor(Handle handle) { return find_descriptor(state().tensors, handle); }
const Scalar& find_scalar(Handle handle) { return find_descriptor(state().scalars, handle); }
const Shape& find_int_array(Handle handle) { return find_descriptor(state().int_arrays, handle); }

std::vector<Tensor> find_tensor_list(Handle handle) {
  std::vector<Tensor> members;
  for (const Handle member : find_descriptor(state().tensor_lists, handle)) {
    members.push_back(find_tensor(member));
  }
  return members;
}

extern "C" {

Handle cannsim_aclCreateTensor(const int64_t* dims, uint64_t rank, int dtype,
                               const int64_t* strides, int64_t offset, int format,
                               const int64_t* storage_dims, uint64_t storage_rank, Address data) {
  return create_descriptor(__func__, state().tensors, [&] {
    const Shape shape = read_dims(dims, rank);
    insist(offset >= 0, kNnInvalid, "offset is negative");
    Tensor view{shape, strides ? read_dims(strides, rank) : row_major(shape), dtype, offset, data};
    const size_t stored = count(read_dims(storage_dims, storage_rank)) * item_size(dtype);
    const Range range = extent(view);
    expect(range.size == 0 || range.start - data + range.size <= stored,
           "the view reaches beyond storageDims");
    expect(format == kFormatNd, "format is not ND");
    expect(data % 32 == 0, "tensorData is not 32-byte aligned");
    return view;
  });
}

Handle cannsim_aclCreateScalar(const uint8_t* value, int dtype) {
  return create_descriptor(__func__, state().scalars, [&] {
    require(value, kNnNullptr, "value is null");
    require(among(dtype, kOrdinary | kWideUnsigned | kComplexes), kNnInvalid, "unknown dtype");
    return Scalar{dtype, Bytes(value, value + item_size(dtype))};
  });
}

Handle cannsim_aclCreateIntArray(const int64_t* values, uint64_t size) {
  return create_descriptor(__func__, state().int_arrays, [&] {
    require(values || size == 0, kNnNullptr, "value is null");
    return Shape(values, values + size);
  });
}

Handle cannsim_aclCreateTensorList(const Handle* members, uint64_t size) {
  return create_descriptor(__func__, state().tensor_lists, [&] {
    require(members || size == 0, kNnNullptr, "value is null");
    return std::vector<Handle>(members, members + size);
  });
}

int cannsim_aclDestroyTensor(Handle tensor) {
  return releasing_call(__func__, [&] { destroy_descriptor(state().tensors, tensor); });
}

int cannsim_aclDestroyScalar(Handle scalar) {
  return releasing_call(__func__, [&] { destroy_descriptor(state().scalars, scalar); });
}

int cannsim_aclDestroyIntArray(Handle array) {
  return releasing_call(__func__, [&] { destroy_descriptor(state().int_arrays, array); });
}

int cannsim_aclDestroyTensorList(Handle list) {
  return releasing_call(__func__, [&] {
    auto& lists = state().tensor_lists;
    if (lists.contains(list)) {
      for (const Handle member : lists[list]) destroy_descriptor(state().tensors, member);
    }
    destroy_descriptor(lists, list);
  });
}

// aclInit does this work already.
int cannsim_aclnnInit(const char*) {
  return call(__func__, [] {});
}

}  // extern "C"
}  // namespace cannsim
