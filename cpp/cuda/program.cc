#include "cuda/program.h"

#include <algorithm>

namespace jax_aclnn::cuda {
namespace {

const char* TypeName(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat32:
      return "float";
    case Dtype::kBfloat16:
      return "Bfloat16";
    case Dtype::kFloat16:
      return "Float16";
    case Dtype::kInt32:
      return "int32_t";
    case Dtype::kUint32:
      return "uint32_t";
    case Dtype::kInt64:
      return "int64_t";
    case Dtype::kUint64:
      return "uint64_t";
    default:
      return "void";  // Only Bytes takes this.
  }
}

struct Field {
  std::string_view name;
  std::optional<Dtype> dtype;  // A number has none.
  bool is_written;
  int64_t word;
};

std::vector<Field> FieldsOf(const Call& launch) {
  std::vector<Field> fields;
  const auto add = [&](std::string_view name, const Buffer& buffer, bool is_written) {
    fields.push_back({name, buffer.dtype, is_written, reinterpret_cast<intptr_t>(buffer.data)});
  };
  const std::vector<std::string_view> results = Words(launch.Text("results"));
  for (const std::string_view name : Words(launch.Text("operands"))) {
    if (name == "after" || std::ranges::count(results, name)) continue;
    add(name, launch.Operand(name), /*is_written=*/false);
  }
  for (const std::string_view name : results) add(name, launch.Result(name), /*is_written=*/true);
  for (const std::string_view name : Words(launch.Text("numbers"))) {
    fields.push_back({name, std::nullopt, false, launch.Integer(name)});
  }
  return fields;
}

std::string TypeOf(const Field& field) {
  if (!field.dtype) return "int64_t";
  return std::string(field.is_written ? "" : "const ") + TypeName(*field.dtype) + "* __restrict__";
}

}  // namespace

std::string SourceOf(const Call& launch, bool is_aligned) {
  std::string parameters, assignments;
  int count = 0;
  for (const Field& field : FieldsOf(launch)) {
    const std::string name = "argument" + std::to_string(count++);
    parameters.append(count == 1 ? "" : ", ").append(TypeOf(field)).append(" ").append(name);
    assignments.append("  job.").append(field.name).append(" = ").append(name).append(";\n");
  }
  return "constexpr int kLanes = " + std::to_string(launch.Integer("lanes")) + ";\n" +
         "constexpr bool kAligned = " + (is_aligned ? "true" : "false") + ";\n" +
         "#include \"cuda/kernels/jobs.h\"\n"
         "using namespace jax_aclnn;\n"
         "using namespace jax_aclnn::cuda;\n"
         "extern \"C\" __global__ void __launch_bounds__(" +
         std::to_string(kBlockThreads) + ") Kernel(" + parameters + ") {\n  " +
         std::string(launch.Text("job")) + " job = {};\n" + assignments + "  RunThread(job);\n}\n";
}

std::vector<int64_t> ArgumentsOf(const Call& launch) {
  std::vector<int64_t> words;
  for (const Field& field : FieldsOf(launch)) words.push_back(field.word);
  return words;
}

bool IsAligned(const Call& launch) {
  return std::ranges::all_of(Words(launch.Text("packed")), [&](std::string_view name) {
    const std::optional<Buffer> result = launch.OptionalResult(name);
    return reinterpret_cast<intptr_t>((result ? *result : launch.Operand(name)).data) % 16 == 0;
  });
}

}  // namespace jax_aclnn::cuda
