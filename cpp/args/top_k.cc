#include "args/top_k.h"

namespace jax_aclnn {

TopKArgs::TopKArgs(const Call& call)
    : table(call.Operand("table")),
      queries(call.Operand("queries")),
      window(call.Operand("window")),
      scores(call.Result("scores")),
      ids(call.Result("ids")),
      bias(call.OptionalOperand("bias")),
      excluded(call.OptionalOperand("excluded")),
      offsets(call.OptionalOperand("offsets")),
      bits(call.Integer("bits")),
      bias_by_id(call.Integer("bias_by_id")) {
  const auto is = [](const Buffer& buffer, Dtype dtype, int64_t rank) {
    return buffer.dtype == dtype && buffer.rank == rank;
  };
  Require(is(queries, Dtype::kFloat32, 2) && queries.dims[1] > 0, "a matrix of float32 queries");
  query_count = queries.dims[0];
  width = queries.dims[1];
  Require(bits == 0 || bits == 8 || (bits == 4 && width % 2 == 0), "0, 8 or 4 bits");
  Require(table.rank == 2 && (bits ? table.dtype == Dtype::kUint8 : IsFloat(table.dtype)) &&
              table.dims[1] == (bits ? width * bits / 8 + bits : width),
          "a table as wide as the queries");
  Require(is(window, Dtype::kInt32, 1) && window.size() == 2, "a window of two integers");
  Require(is(scores, Dtype::kFloat32, 2) && scores.dims[0] == query_count &&
              ids.dtype == Dtype::kInt32 && SameShape(ids, scores),
          "scores and ids for each query");
  k = scores.dims[1];
  Require(!bias || (is(*bias, Dtype::kFloat32, 1) && (bias_by_id || bias->size() == table.dims[0])),
          "a float32 bias for each row");
  if (offsets) {
    Require(excluded && is(*excluded, Dtype::kInt32, 1) && is(*offsets, Dtype::kInt32, 1) &&
                offsets->size() == query_count + 1,
            "a list of excluded ids, and an offset for each query and one more");
  } else {
    Require(!excluded || (is(*excluded, Dtype::kInt32, 2) && excluded->dims[0] == query_count),
            "excluded ids for each query");
  }
}

}  // namespace jax_aclnn
