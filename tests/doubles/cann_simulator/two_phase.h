// What the ops share: argument look-up, common checks and the two phases.
#pragma once

#include "views.h"

namespace cannsim {

constexpr int64_t kMaxRank = 8;

// descriptors.cc. Each notes that the executor being made needs the descriptor.
const Tensor& find_tensor(Handle handle);
const Scalar& find_scalar(Handle handle);
const Shape& find_int_array(Handle handle);
std::vector<Tensor> find_tensor_list(Handle handle);

inline void check(bool condition, const char* message) { require(condition, kNnInvalid, message); }

inline void check_dtype(const Tensor& tensor, Dtypes allowed) {
  if (!has_bfloat16()) allowed &= ~dtypes({kBfloat16});
  check(among(tensor.dtype, allowed), "a dtype is not supported");
}

inline void check_rank(const Tensor& tensor, int64_t lowest = 0) {
  check(tensor.rank() >= lowest, "a tensor has too few dimensions");
  check(tensor.rank() <= kMaxRank, "a tensor has more than 8 dimensions");
}

inline int64_t check_dim(int64_t dim, const Tensor& tensor) {
  check(dim >= -tensor.rank() && dim < tensor.rank(), "dim is out of range");
  return dim < 0 ? dim + tensor.rank() : dim;
}

// executor.cc
std::string op_of_phase1();
void make_executor(Plan plan, uint64_t* workspace_size, Handle* executor);
int phase2(const char* symbol, Address workspace, uint64_t size, Handle executor, Handle stream);

template <class MakePlan>
int phase1(const char* symbol, uint64_t* workspace_size, Handle* executor, MakePlan make_plan) {
  return call(symbol, [&] {
    require(workspace_size && executor, kNnNullptr, "workspaceSize or executor is null");
    current_device(kNnRuntime);
    require(chip_has(op_of_phase1()), kNnNoKernel, "this chip does not have the operator");
    make_executor(make_plan(), workspace_size, executor);
  });
}

#define CANNSIM_PHASE2(op)                                                                        \
  extern "C" int cannsim_##op(Address workspace, uint64_t size, Handle executor, Handle stream) { \
    return phase2(__func__, workspace, size, executor, stream);                                   \
  }

}  // namespace cannsim
