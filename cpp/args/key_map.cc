#include "args/key_map.h"

namespace jax_aclnn {
namespace {

bool HasRowsOfWords(const Buffer& buffer, int64_t words) {
  return buffer.dtype == Dtype::kUint32 && buffer.rank == 2 && buffer.dims[0] > 0 &&
         buffer.dims[1] == words;
}

bool HasWords(const Buffer& buffer, int64_t words) {
  return buffer.dtype == Dtype::kUint32 && buffer.rank == 1 && buffer.dims[0] == words;
}

}  // namespace

FindKeysArgs::FindKeysArgs(const Call& call)
    : keys(call.Operand("keys")),
      slots(call.Operand("slots")),
      counters(call.Operand("counters")),
      ids(call.Result("ids")) {
  Require(keys.dtype == Dtype::kUint32 && keys.rank > 0 && keys.dims[keys.rank - 1] == 2,
          "keys of two words");
  Require(ids.dtype == Dtype::kInt32 && ids.rank == keys.rank - 1 &&
              SameAxes(ids, 0, keys, 0, ids.rank),
          "an id for each key");
  Require(ids.size() < INT32_MAX, "fewer than 2**31 keys");
  Require(HasRowsOfWords(slots, 3) && HasWords(counters, 7), "the state of a KeyMap");
}

InsertKeysArgs::InsertKeysArgs(const Call& call)
    : FindKeysArgs(call),
      fresh(call.Result("fresh")),
      held(call.Result("held")),
      stamps(call.Result("stamps")),
      admit(call.Integer("admit")),
      evicts(call.Integer("evicts")) {
  Require(SameType(fresh, ids), "a fresh id for each key");
  Require(HasRowsOfWords(held, 2), "a key for each id");
  capacity = held.dims[0];
  slots = call.Result("slots");
  counters = call.Result("counters");
  Require(capacity <= INT32_MAX && HasWords(stamps, capacity), "a stamp for each id");
  for (const char* name : {"held", "slots", "stamps", "counters"}) {
    Require(SameType(call.Operand(name), call.Result(name)), "a new state like the old one");
  }
  Require(slots.dims[0] > capacity, "more slots than ids");
}

}  // namespace jax_aclnn
