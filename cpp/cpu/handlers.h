// The CPU back end. Each handler's operands are described in args/, or else in checks.cc.
#pragma once

#include "host/call.h"

namespace jax_aclnn::cpu {

void Embedding(const HostCall& call);
void IndexAdd(const HostCall& call);
void IndexCopy(const HostCall& call);
void Gather(const HostCall& call);
void ScatterAdd(const HostCall& call);
void Scatter(const HostCall& call);
void SortSegments(const HostCall& call);
void EdgeReduce(const HostCall& call);
void EdgeDots(const HostCall& call);
void SegmentSoftmax(const HostCall& call);
void Quantize(const HostCall& call);
void QuantizedBag(const HostCall& call);
void Lerp(const HostCall& call);
void Split(const HostCall& call);
void Concatenate(const HostCall& call);
void EmbeddingBag(const HostCall& call);
void EmbeddingBagBackward(const HostCall& call);
void EmbeddingBagDots(const HostCall& call);
void PoolFeatures(const HostCall& call);
void FeatureTerms(const HostCall& call);
void CheckFeatures(const HostCall& call);
void FindKeys(const HostCall& call);
void InsertKeys(const HostCall& call);
void TopK(const HostCall& call);
void CheckIndex(const HostCall& call);
void Report(const HostCall& call);
void After(const HostCall& call);
void SparseMerge(const HostCall& call);
void SparseAdd(const HostCall& call);
void SparseStep(const HostCall& call);

inline constexpr NamedHandler kHandlers[] = {
    {"embedding", Embedding},
    {"take", Embedding},
    {"index_add", IndexAdd},
    {"index_copy", IndexCopy},
    {"gather", Gather},
    {"scatter_add", ScatterAdd},
    {"scatter", Scatter},
    {"sort_segments", SortSegments},
    {"edge_reduce", EdgeReduce},
    {"edge_dots", EdgeDots},
    {"segment_softmax", SegmentSoftmax},
    {"quantize", Quantize},
    {"quantized_bag", QuantizedBag},
    {"lerp", Lerp},
    {"lerp_inplace", Lerp},
    {"split", Split},
    {"concatenate", Concatenate},
    {"embedding_bag", EmbeddingBag},
    {"embedding_bag_backward", EmbeddingBagBackward},
    {"embedding_bag_dots", EmbeddingBagDots},
    {"pool_features", PoolFeatures},
    {"feature_terms", FeatureTerms},
    {"check_features", CheckFeatures},
    {"find_keys", FindKeys},
    {"insert_keys", InsertKeys},
    {"top_k", TopK},
    {"check_index", CheckIndex},
    {"report", Report},
    {"after", After},
    {"sparse_merge", SparseMerge},
    {"sparse_add", SparseAdd},
    {"sparse_step", SparseStep},
};

}  // namespace jax_aclnn::cpu
