// split and concatenate.
#include "cpu/handlers.h"
#include "example.h"

namespace jax_aclnn::test {

Example Split(Draw& draw) {
  const Shape shape = draw.Sizes(1 + draw.Below(3), draw.scale);
  const Array whole = draw.Values(draw.AnyDtype(), shape);
  const int64_t axis = draw.Below(shape.size());
  Example example;
  for (int64_t begin = 0, left = 1 + draw.Size(20); left > 0; --left) {
    const int64_t rest = shape[axis] - begin;
    Shape own = shape, at(shape.size());
    own[axis] = left == 1 ? rest : draw.Below(2 * rest / left + 1);
    Array piece(whole.dtype, own);
    for (int64_t k = 0, count = piece.size(); k < count; ++k, Advance(at, own)) {
      at[axis] += begin;
      piece.Copy(k, whole, whole.Position(at));
      at[axis] -= begin;
    }
    begin += own[axis];
    example.expected.push_back(piece);
  }
  example.handler = cpu::Split;
  example.operands = {whole};
  example.integers = {{"axis", axis}};
  return example;
}

Example Concatenate(Draw& draw) {
  const Example split = Split(draw);
  Example example;
  example.handler = cpu::Concatenate;
  example.operands.assign(split.expected.begin(), split.expected.end());
  example.integers = split.integers;
  example.expected = {*split.operands[0]};
  return example;
}

}  // namespace jax_aclnn::test
