// The operands of a KeyMap's handlers, checked. docs/keys.md has the format of the state.
#pragma once

#include "core/call.h"

namespace jax_aclnn {

// keys slots counters -> ids. Keys are uint32 [..., 2], and ids int32 [...].
struct FindKeysArgs {
  explicit FindKeysArgs(const Call& call);

  Buffer keys, slots, counters, ids;
};

// keys held slots stamps counters -> ids fresh held slots stamps counters. A new key gets in with a
// chance of `admit` in 2**32.
struct InsertKeysArgs : FindKeysArgs {
  explicit InsertKeysArgs(const Call& call);

  Buffer fresh, held, stamps;
  int64_t capacity, admit;
  bool evicts;
};

}  // namespace jax_aclnn
