// Handlers that compute nothing: they check, or they put other work in order.
#include "cpu/handlers.h"
#include "host/index.h"
#include "host/memory.h"
#include "host/report.h"

namespace jax_aclnn::cpu {

// ids -> zero, once they have been checked against the attribute "bound".
void CheckIndex(const HostCall& call) {
  Index(IndexArg::Of(call, call.Integer("bound"), call.Integer("hidden_axes")))
      .Check(call.workers());
  After(call);
}

void Report(const HostCall& call) {
  const Finding finding(call);
  if (finding.IsFault()) finding.Throw();
  FillZero(call.workers(), finding.zero.data, finding.zero.bytes());
}

// reads... -> zero, which XLA cannot know.
void After(const HostCall& call) { Initialize(call.workers(), call.Result("zero"), std::nullopt); }

}  // namespace jax_aclnn::cpu
