// NVRTC, on the host's compiler.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "state.h"

namespace {

namespace fs = std::filesystem;

enum { kInvalidInput = 3, kInvalidProgram, kInvalidOption, kCompilation, kInternalError = 11 };

using Files = std::map<std::string, std::string>;

struct Program {
  Files files;
  std::string log, cubin, ptx;
};

auto& programs = *new std::set<Program*>;           // `state.mutex` guards it.
auto& sources = *new std::map<std::string, Files>;  // By shared object, and guarded likewise.

int EnterProgram(const char* entry_point, Program* program) {
  TRY(Enter(entry_point));
  bool live = (std::lock_guard(state.mutex), programs.contains(program));
  REQUIRE(live, kInvalidProgram, "not a program");
  return 0;
}

std::vector<int> Architectures() {
  auto& all = state.switches.compiler_architectures;
  return {all, std::find(all, std::end(all), 0)};
}

// Runs the compile command in `folder`, where it leaves kernel.so and log.
bool RunCompiler(const std::string& folder) {
  std::vector<char*> variables;
  for (char** variable = environ; *variable; ++variable) {
    // A preloaded sanitizer would slow the compiler, and fail it for its leaks.
    if (!std::string_view(*variable).starts_with("LD_PRELOAD=")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  std::string script = "cd \"$0\" && exec " + state.compile_command + " -o kernel.so >log 2>&1";
  const char* words[] = {"sh", "-c", script.c_str(), folder.c_str(), nullptr};
  pid_t child;
  int status = -1;
  if (posix_spawn(&child, "/bin/sh", nullptr, nullptr, (char**)words, variables.data()))
    return false;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status == 0;
}

// Returns the path that its shared object will have.
std::string Enlist(const Files& files) {
  std::string key;
  for (auto& [name, text] : files) key += name + '\0' + text + '\0';
  std::string object = state.cache + '/' + std::to_string(std::hash<std::string>()(key)) + ".so";
  std::lock_guard lock(state.mutex);
  sources.emplace(object, files);
  return object;
}

}  // namespace

// Each compilation has its own folder and ends in a rename, so processes can share the cache.
int Build(const std::string& object, std::string& log) {
  if (fs::exists(object)) return 0;
  std::string folder = state.cache + "/XXXXXX";
  REQUIRE(mkdtemp(folder.data()), kInternalError, "cannot write in " + state.cache);
  const Files files = (std::lock_guard(state.mutex), sources[object]);
  for (auto& [name, text] : files) {
    fs::create_directories((fs::path(folder) / name).parent_path());
    std::ofstream(fs::path(folder) / name) << text;
  }
  bool built = RunCompiler(folder);
  if (built) fs::rename(folder + "/kernel.so", object);
  std::getline(std::ifstream(folder + "/log"), log, '\0');
  fs::remove_all(folder);
  REQUIRE(built, kCompilation, log);
  return 0;
}

EXPORT int nvrtcVersion(int* major, int* minor) {
  TRY(Enter(__func__));
  *major = 13, *minor = 0;
  return 0;
}

EXPORT const char* nvrtcGetErrorString(int status) {
  static constexpr const char* kNames[] = {"NVRTC_SUCCESS",
                                           "NVRTC_ERROR_OUT_OF_MEMORY",
                                           "NVRTC_ERROR_PROGRAM_CREATION_FAILURE",
                                           "NVRTC_ERROR_INVALID_INPUT",
                                           "NVRTC_ERROR_INVALID_PROGRAM",
                                           "NVRTC_ERROR_INVALID_OPTION",
                                           "NVRTC_ERROR_COMPILATION",
                                           "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE"};
  Enter(__func__);
  if (status == kInternalError) return "NVRTC_ERROR_INTERNAL_ERROR";
  return size_t(status) < std::size(kNames) ? kNames[status] : "NVRTC_ERROR unknown";
}

EXPORT int nvrtcGetNumSupportedArchs(int* count) {
  TRY(Enter(__func__));
  *count = Architectures().size();
  return 0;
}

EXPORT int nvrtcGetSupportedArchs(int* architectures) {
  TRY(Enter(__func__));
  for (int architecture : Architectures()) *architectures++ = architecture;
  return 0;
}

EXPORT int nvrtcCreateProgram(Program** program, const char* source, const char*, int count,
                              const char* const* headers, const char* const* names) {
  TRY(Enter(__func__));
  REQUIRE(source && count >= 0 && (!count || (headers && names)), kInvalidInput, "bad arguments");
  Program made;
  made.files["program.cu"] = source;
  for (int i = 0; i < count; ++i) {
    std::string name = names[i];
    REQUIRE(!name.starts_with('/') && name.find("..") == name.npos &&
                made.files.emplace(name, headers[i]).second,
            kInvalidInput, "a header cannot be named " + name);
  }
  std::lock_guard lock(state.mutex);
  programs.insert(*program = new Program(std::move(made)));
  return 0;
}

EXPORT int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  TRY(EnterProgram(__func__, program));
  program->log = program->cubin = program->ptx = "";
  std::set<std::string> rest(options, options + count);
  for (auto* needed : {"--std=c++20", "--device-as-default-execution-space", "--fmad=false"}) {
    REQUIRE(rest.erase(needed), kInvalidOption, program->log = needed + std::string(" is missing"));
  }
  std::string architecture;
  bool real = false;
  for (int known : Architectures()) {
    std::string number = std::to_string(known);
    real = rest.erase("--gpu-architecture=sm_" + number);
    if (!real && !rest.erase("--gpu-architecture=compute_" + number)) continue;
    architecture = number;
    break;
  }
  REQUIRE(rest.empty(), kInvalidOption, program->log = "unsupported option " + *rest.begin());
  REQUIRE(!architecture.empty(), kInvalidOption, program->log = "no architecture");
  const std::string object = Enlist(program->files);
  if (state.switches.builds_at_once) TRY(Build(object, program->log));
  program->ptx = kPtx + architecture + ' ' + object;
  if (real) program->cubin = kCubin + architecture + ' ' + object + '\0';
  return 0;
}

// The log and the PTX count a final NUL in their sizes. A virtual architecture has no cubin.
#define GETTERS(Name, member, nul)                                          \
  EXPORT int nvrtcGet##Name##Size(Program* program, size_t* size) {         \
    TRY(EnterProgram(__func__, program));                                   \
    *size = program->member.size() + nul;                                   \
    return 0;                                                               \
  }                                                                         \
  EXPORT int nvrtcGet##Name(Program* program, char* out) {                  \
    TRY(EnterProgram(__func__, program));                                   \
    std::copy_n(program->member.data(), program->member.size() + nul, out); \
    return 0;                                                               \
  }
GETTERS(ProgramLog, log, 1)
GETTERS(PTX, ptx, 1)
GETTERS(CUBIN, cubin, 0)

EXPORT int nvrtcDestroyProgram(Program** program) {
  TRY(EnterProgram(__func__, *program));
  std::lock_guard lock(state.mutex);
  programs.erase(*program);
  delete *program;
  *program = nullptr;
  return 0;
}
