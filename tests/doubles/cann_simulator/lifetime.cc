// Initialisation and finalisation, and their count.
#include "state.h"

namespace cannsim {
namespace {

void finalize(bool whatever_the_count) {
  State& sim = state();
  expect(!sim.exiting, "called after static destruction has begun");
  require(sim.init_count > 0, kAclRepeatFinalize, "repeated");
  sim.init_count = whatever_the_count ? 0 : sim.init_count - 1;
  if (sim.init_count > 0) return;
  while (!sim.contexts.empty()) close_context(sim.contexts.begin()->first);
  sim.devices.clear();
}

}  // namespace

void require_initialized() {
  require(state().init_count > 0, kAclUninitialized, "CANN is not initialised");
}

extern "C" {

int cannsim_aclInit(const char*) {
  return call(__func__, [] {
    const bool first = state().init_count == 0;
    if (first || kVersion >= 85) ++state().init_count;
    require(first, kAclRepeatInitialize, "repeated");
  });
}

int cannsim_aclFinalize() {
  return releasing_call(__func__, [] { finalize(true); });
}

int cannsim_aclFinalizeReference(uint64_t* remaining) {
  return releasing_call(__func__, [&] {
    finalize(false);
    if (remaining) *remaining = state().init_count;
  });
}

}  // extern "C"
}  // namespace cannsim
