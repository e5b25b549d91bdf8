// Compiles kernels with NVRTC. An architecture is a compute capability times ten, such as 90.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

namespace jax_aclnn::cuda {

// NVRTC 13.0 cannot open its library of builtins, unless that has been loaded already.
void SetCompilerPath(std::string path, std::string builtins);
// Compiles an empty kernel. Throws if NVRTC loads but does not work.
void TryCompiler(int architecture);
std::string CompilerVersion();
std::vector<int> CompilerArchitectures();

// The newest architecture whose code runs on this one. Throws if the compiler has none.
int TargetFor(int architecture);

// Machine code, or PTX for a device that the compiler does not know. Each is compiled once.
const std::string& Compile(const std::string& source, int architecture);

// Every source that has been compiled.
std::set<std::string> CompiledSources();

// The headers that a kernel may include, by name.
std::map<std::string, std::string> KernelHeaders();

}  // namespace jax_aclnn::cuda
