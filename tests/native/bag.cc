// embedding_bag, and its derivatives for the table and for the weights.
#include <algorithm>
#include <cmath>

#include "bag_call.h"

namespace jax_aclnn::test {

Example EmbeddingBag(Draw& draw) {
  const std::string mode = draw.Among({"sum", "sum", "mean", "max", "argmax", "pick"});
  BagCall call(draw, mode);
  const bool maximises = mode == "max" || mode == "argmax";
  Array table = draw.Values(call.dtype, call.table);
  for (int64_t i = 0; maximises && i < table.size(); i += 1 + draw.Below(40)) {
    table.SetReal(i, draw.Among<double>({NAN, INFINITY, -INFINITY, 2.0}));
  }
  Array pooled(mode == "argmax" ? Dtype::kInt32 : call.dtype, call.pooled);
  for (int64_t cell = 0; cell < pooled.size(); ++cell) {
    const auto& bag = call.bags[cell / call.width];
    double total = 0;
    int64_t winner = -1;
    for (const auto& member : bag) {
      const double value = table.Real(member.first_cell + cell % call.width);
      if (!maximises) {
        total = Rounded(call.dtype, total + Rounded(call.dtype, call.Factor(cell, member) * value));
      } else if (winner < 0 || value > total || (std::isnan(value) && !std::isnan(total))) {
        total = value;
        winner = member.position % call.length;
      }
    }
    if (mode == "mean" && !bag.empty()) total = Rounded(call.dtype, total / bag.size());
    mode == "argmax" ? pooled.SetInteger(cell, winner) : pooled.SetReal(cell, total);
  }
  // A pick reads only the ids that it picks; the argmax before it has checked them all.
  if (mode == "pick" && pooled.size() > 0 && !call.example.always_raises) call.example.error = "";
  call.example.operands.Add("table", table);
  call.example.expected = {{"pooled", pooled}};
  return call.example;
}

Example EmbeddingBagBackward(Draw& draw) {
  const std::string mode = draw.Among({"sum", "sum", "mean", "pick"});
  BagCall call(draw, mode);
  const Array pooled = draw.Values(call.dtype, call.pooled);
  const auto initial = draw.Initial(call.dtype, call.table);
  Array sums = initial.value_or(Array(call.dtype, call.table)).As(Widened(call.dtype));
  for (int64_t cell = 0; cell < pooled.size(); ++cell) {
    const auto& bag = call.bags[cell / call.width];
    const double value = pooled.Real(cell) / (mode == "mean" ? bag.size() : 1);
    for (const auto& member : bag) {
      const int64_t target = member.first_cell + cell % call.width;
      const double term = Rounded(call.dtype, call.Factor(cell, member) * value);
      sums.SetReal(target, sums.Real(target) + term);
    }
  }
  call.example.operands.Add("pooled", pooled);
  call.example.operands.Add("table", initial);
  call.example.in_place = {{"table", "table"}};
  call.example.expected = {{"table", sums.As(call.dtype)}};
  call.example.exact = mode != "mean";
  return call.example;
}

Example EmbeddingBagDots(Draw& draw) {
  BagCall call(draw, "mean");
  const Array table = draw.Values(call.dtype, call.table);
  const Array pooled = draw.Values(call.dtype, call.pooled);
  Array dots(Widened(call.dtype), call.index);
  for (size_t bag = 0; bag < call.bags.size(); ++bag) {
    for (const auto& member : call.bags[bag]) {
      double dot = 0;
      for (int64_t i = 0; i < call.width; ++i) {
        dot += table.Real(member.first_cell + i) * pooled.Real(bag * call.width + i);
      }
      dots.SetReal(member.position, dot);
    }
  }
  call.example.operands.Add("table", table);
  call.example.operands.Add("pooled", pooled);
  call.example.expected = {{"dots", dots}};
  call.example.exact = false;
  return call.example;
}

}  // namespace jax_aclnn::test
