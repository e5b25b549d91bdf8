// top_k, against a stable sort. The values are small integers, so every order of summing is exact.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "example.h"

namespace jax_aclnn::test {

Example TopK(Draw& draw) {
  const int64_t bits = draw.Among({0, 0, 8, 4}), width = (draw.Size(40) + 1) * (bits == 4 ? 2 : 1);
  const int64_t rows = draw.Size(std::min<int64_t>(draw.scale, 30'000));
  const int64_t count = draw.Size(std::min<int64_t>(draw.scale, rows > 2000 ? 20 : 100));
  const int64_t k = draw.Size(std::min<int64_t>(draw.scale, 300));
  const int64_t first = draw.OneIn(2) ? 0 : draw.Below(2 * rows + 1) - rows;
  const int64_t bound = draw.OneIn(2) ? rows : draw.Below(2 * rows + 1);

  std::vector<int> values(rows * width);
  const int64_t code_bytes = width * bits / 8, spread = draw.Among({1, 3, 16});
  Array table = bits ? Array(Dtype::kUint8, {rows, code_bytes + bits})
                     : Array(draw.FloatDtype(), {rows, width});
  for (int64_t i = 0; i < rows * width; ++i) {
    const int64_t code = draw.Below(spread);
    values[i] = 2 * code - 9;
    if (bits == 0) table.SetReal(i, values[i]);
    if (bits == 0) continue;
    char* const row = &table.bytes[i / width * table.shape[1]];
    row[i % width * bits / 8] |= code << i % width * bits % 8;
    const float factors[] = {2, -9};
    const uint16_t halves[] = {EncodeHalf(Dtype::kFloat16, 2), EncodeHalf(Dtype::kFloat16, -9)};
    std::memcpy(row + code_bytes, bits == 8 ? static_cast<const void*>(factors) : halves, bits);
  }
  const bool by_id = draw.OneIn(2), has_bias = draw.OneIn(2), is_ragged = draw.OneIn(2);
  Array queries(Dtype::kFloat32, {count, width}),
      bias(Dtype::kFloat32, {by_id ? bound + draw.Below(3) : rows});
  for (int64_t i = 0; i < queries.size(); ++i) queries.SetReal(i, draw.Below(7) - 3);
  for (int64_t i = 0; has_bias && i < bias.size(); ++i)
    bias.SetReal(i, draw.OneIn(9) ? draw.Among({NAN, -INFINITY}) : draw.Below(5));
  const int64_t each = draw.Below(6);
  Array excluded(Dtype::kInt32, is_ragged ? Shape{count * each} : Shape{count, each});
  Array offsets(Dtype::kInt32, {count + 1}), window(Dtype::kInt32, {2});
  for (int64_t i = 0; i < excluded.size(); ++i) excluded.SetInteger(i, draw.Below(bound + 1) - 1);
  for (int64_t q = 0; q <= count; ++q) offsets.SetInteger(q, q * each);
  window.SetInteger(0, first);
  window.SetInteger(1, bound);

  Array scores(Dtype::kFloat32, {count, k}), ids(Dtype::kInt32, {count, k});
  for (int64_t q = 0; q < count; ++q) {
    std::vector<std::pair<double, int64_t>> ranked;
    for (int64_t row = std::max<int64_t>(first, 0); row < std::min(first + bound, rows); ++row) {
      double score = bias.Real(by_id ? row - first : row);
      for (int64_t d = 0; d < width; ++d)
        score += values[row * width + d] * queries.Real(q * width + d);
      bool counts = score > -INFINITY;
      for (int64_t i = 0; i < each; ++i) counts &= excluded.Integer(q * each + i) != row - first;
      if (counts) ranked.emplace_back(-score, row - first);
    }
    std::sort(ranked.begin(), ranked.end());
    ranked.resize(k, {INFINITY, -1});
    for (int64_t i = 0; i < k; ++i) {
      scores.SetReal(q * k + i, -ranked[i].first);
      ids.SetInteger(q * k + i, ranked[i].second);
    }
  }
  Example example;
  example.operands = {{"table", table}, {"queries", queries}, {"window", window}};
  if (has_bias) example.operands.Add("bias", bias);
  if (each > 0) example.operands.Add("excluded", excluded);
  if (each > 0 && is_ragged) example.operands.Add("offsets", offsets);
  example.integers = {{"bits", bits}, {"bias_by_id", by_id}};
  example.expected = {{"scores", scores}, {"ids", ids}};
  return example;
}

}  // namespace jax_aclnn::test
