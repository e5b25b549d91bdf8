// The level of determinism: one for the process, and one for each context.
#include "state.h"

namespace cannsim {
namespace {

constexpr int kOptDeterministic = 0;

int64_t& process_level() {
  require_initialized();
  return state().level;
}

int64_t& context_level() {
  current_device();
  return state().contexts[this_thread().context].level;
}

void write_level(const char* scope, int64_t& level, int option, int64_t value) {
  require(option == kOptDeterministic && value >= 0 && value <= 3, kAclInvalidParam,
          "unknown option or value");
  level = value;
  state().records.flag_writes += scope + (" " + std::to_string(value)) + "\n";
}

void read_level(int64_t level, int option, int64_t* value) {
  require(option == kOptDeterministic && value, kAclInvalidParam, "unknown option or null value");
  *value = level;
}

}  // namespace

int64_t determinism_level() { return kVersion >= 90 ? process_level() : context_level(); }

extern "C" {

int cannsim_aclrtSetSysParamOpt(int option, int64_t value) {
  return call(__func__, [&] { write_level("process", process_level(), option, value); });
}

int cannsim_aclrtGetSysParamOpt(int option, int64_t* value) {
  return call(__func__, [&] { read_level(process_level(), option, value); });
}

int cannsim_aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return call(__func__, [&] { write_level("context", context_level(), option, value); });
}

int cannsim_aclrtCtxGetSysParamOpt(int option, int64_t* value) {
  return call(__func__, [&] { read_level(context_level(), option, value); });
}

}  // extern "C"
}  // namespace cannsim
