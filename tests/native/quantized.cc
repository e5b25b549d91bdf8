// quantize, and quantized_bag on rows of random bytes.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "bag_call.h"

namespace jax_aclnn::test {

Example Quantize(Draw& draw) {
  const int bits = draw.Among({8, 4});
  const int64_t width = std::max<int64_t>(draw.Size(70), 1) * 8 / bits;
  const int64_t code_bytes = width * bits / 8, row_bytes = code_bytes + bits;
  const Shape shape = draw.Sizes(1 + draw.Below(2), 1 + draw.scale / width);
  Array rows = draw.Values(draw.FloatDtype(), shape + Shape{width});
  Array data(Dtype::kUint8, shape + Shape{row_bytes}), faults(Dtype::kInt32, shape);
  const auto rounded = [](double value) { return Rounded(Dtype::kFloat32, value); };
  for (int64_t row = 0; row < faults.size(); ++row) {
    if (draw.OneIn(20)) {
      rows.SetReal(row * width + draw.Below(width), draw.Among<double>({NAN, INFINITY}));
      faults.SetInteger(row, 1);
      continue;
    }
    const double size = draw.Among({1.0, 1.0, 1e-6, 1e-39});  // The last is subnormal.
    std::vector<double> values;
    for (int64_t i = row * width; i < (row + 1) * width; ++i) {
      rows.SetReal(i, rows.Real(i) * size);
      values.push_back(rounded(rows.Real(i)));
    }
    Array factors(bits == 8 ? Dtype::kFloat32 : Dtype::kFloat16, {2});
    factors.SetReal(1, *std::min_element(values.begin(), values.end()));
    const double bias = factors.Real(1), most = (1 << bits) - 1;
    const double span = rounded(*std::max_element(values.begin(), values.end()) - bias);
    factors.SetReal(0, rounded(span / most));
    if (bits == 4 && factors.Real(0) == 0) factors.SetReal(0, 1);
    const double inverse = rounded(bits == 8 ? 255 / rounded(span + 1e-8f) : 1 / factors.Real(0));
    for (int64_t i = 0; i < width; ++i) {
      const double code = std::rint(rounded(rounded(values[i] - bias) * inverse));
      data.bytes[row * row_bytes + i * bits / 8] |= static_cast<int>(std::clamp(code, 0.0, most))
                                                    << (i * bits % 8);
    }
    std::memcpy(&data.bytes[row * row_bytes + code_bytes], factors.bytes.data(), bits);
  }
  Example example;
  example.operands = {{"rows", rows}};
  example.integers = {{"bits", bits}};
  example.expected = {{"data", data}, {"faults", faults}};
  return example;
}

Example QuantizedBag(Draw& draw) {
  const std::string mode = draw.Among({"sum", "sum", "mean", "max"});
  const int bits = draw.Among({8, 4});
  BagCall call(draw, mode, Dtype::kFloat32, bits);
  const int64_t rows = Product(call.table) / call.width, code_bytes = call.width * bits / 8;
  const Array factors = draw.Values(bits == 8 ? Dtype::kFloat32 : Dtype::kFloat16, {rows, 2});
  const int64_t factor_bytes = 2 * SizeOf(factors.dtype), row_bytes = code_bytes + factor_bytes;
  call.table.back() = row_bytes;
  Array table = draw.Values(Dtype::kUint8, call.table);
  for (int64_t row = 0; row < rows; ++row) {
    std::memcpy(&table.bytes[row * row_bytes + code_bytes], &factors.bytes[row * factor_bytes],
                factor_bytes);
  }
  const auto rounded = [](double value) { return Rounded(Dtype::kFloat32, value); };
  const auto code_at = [&](int64_t row, int64_t column) {
    const int64_t byte = table.Integer(row * row_bytes + column * bits / 8);
    return byte >> (column * bits % 8) & ((1 << bits) - 1);
  };

  Array pooled(Dtype::kFloat32, call.pooled);
  for (int64_t cell = 0; cell < pooled.size(); ++cell) {
    const auto& bag = call.bags[cell / call.width];
    double total = mode == "max" && !bag.empty() ? -INFINITY : 0;
    // A sum adds the biases apart, and that of a long bag starts afresh after every 8 rows.
    double biases = 0, pieces = 0;
    int64_t added = 0;
    for (const auto& member : bag) {
      const int64_t row = member.first_cell / call.width, code = code_at(row, cell % call.width);
      const double scale = factors.Real(2 * row), bias = factors.Real(2 * row + 1);
      if (mode == "max") {
        total = std::max(total, rounded(rounded(code * scale) + bias));
        continue;
      }
      const double weight = mode == "sum" ? call.Factor(cell, member) : 1;
      total = rounded(total + rounded(code * rounded(scale * weight)));
      biases = rounded(biases + rounded(bias * weight));
      if (bag.size() > 256 && ++added % 8 == 0) {
        pieces += rounded(total + biases);
        total = biases = 0;
      }
    }
    if (mode != "max") total = pieces + rounded(total + biases);
    pooled.SetReal(cell, mode == "mean" && !bag.empty() ? total / bag.size() : total);
  }
  call.example.operands.Add("table", table);
  call.example.integers["bits"] = bits;
  call.example.expected = {{"pooled", pooled}};
  call.example.exact = mode == "max";  // A mean is rounded twice here.
  return call.example;
}

}  // namespace jax_aclnn::test
