// The CPU back end. Each handler's operands are described beside their checks, in ops/.
#pragma once

#include "ffi/call.h"

namespace jax_aclnn::cpu {

void Embedding(const Call& call);
void IndexAdd(const Call& call);
void Gather(const Call& call);
void ScatterAdd(const Call& call);
void Lerp(const Call& call);
void Split(const Call& call);
void Concatenate(const Call& call);

// (table, index, offsets or None, factors or None) -> pooled
void EmbeddingBag(const Call& call);
// (pooled, index, offsets or None, factors or None) -> table
void EmbeddingBagBackward(const Call& call);
// (table, index, offsets or None, pooled) -> each id's row times its bag's pooled row
void EmbeddingBagDots(const Call& call);

// (index) -> the same index, checked against the attribute "bound"
void CheckIndex(const Call& call);
// ([found, *coordinates], value) -> zero, or the error for a bad index or offset that was found
void Report(const Call& call);
// (*anything) -> zero, which XLA cannot know
void After(const Call& call);

// A sparse gradient is four operands: ids, rows, sources or None, and scales or None. Row ids[k]
// of it has the term scales[k] * rows[sources[k]]. Ids that are out of range are padding.
//
// (table, *gradient) -> table + gradient
void SparseAdd(const Call& call);
// (settings, *gradient, *state) -> (ids, steps, *state), by the attribute "rule". The ids are
// sorted and distinct, and padded with the attribute "bound". Row-wise Adagrad keeps the gradient
// factored: it gives (ids, scales, sources, *state) for the same rows, and its ids can repeat.
void SparseStep(const Call& call);

}  // namespace jax_aclnn::cpu
