// The Ascend back end. These take the operands of their namesakes in cpu/handlers.h, in host
// memory: each copies them to the device, runs aclnn, and copies the results back.
#pragma once

#include "ffi/call.h"

namespace jax_aclnn::ascend {

void Embedding(const Call& call);
void IndexAdd(const Call& call);
void Gather(const Call& call);
void ScatterAdd(const Call& call);
// Not for float64 or complex dtypes.
void Lerp(const Call& call);
void LerpInplace(const Call& call);
void Split(const Call& call);
void Concatenate(const Call& call);

}  // namespace jax_aclnn::ascend
