#include "binding/host.h"

#include "binding/frame.h"
#include "host/memory.h"
#include "host/projection.h"

namespace jax_aclnn {
namespace {

class XlaHostCall final : public FrameCall<HostCall>, Workers {
 public:
  XlaHostCall(ffi::ThreadPool pool, const Frame& frame) : FrameCall(frame), pool_(pool) {}

  const Workers& workers() const override {
#if defined(HAS_PROJECTION)
    if (const Workers* projected = ProjectedWorkers()) return *projected;
#endif
    return *this;
  }
  int64_t threads() const override { return std::max<int64_t>(pool_.num_threads(), 1); }
  void Schedule(std::function<void()> task) const override { pool_.Schedule(std::move(task)); }

 private:
  mutable ffi::ThreadPool pool_;
};

void AdviseResults(const ffi::RemainingRets& results) {
  int64_t all_bytes = 0;
  std::optional<Buffer> largest;
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    Require(result.has_value(), "results that are arrays");
    const Buffer buffer = FromXla(**result);
    all_bytes += buffer.bytes();
    if (!largest || buffer.bytes() > largest->bytes()) largest = buffer;
  }
  if (all_bytes >= kHugePageThreshold) AdviseBlockAround(*largest, all_bytes);
}

// One binding serves every handler, and XLA gives it no way to pass one along.
thread_local HostHandler current_handler = nullptr;

ffi::Error RunCurrentHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                             ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Catching(attributes, [&] {
    AdviseResults(results);
    current_handler(XlaHostCall(pool, {operands, results, attributes}));
  });
}

}  // namespace

XLA_FFI_Error* RunHandler(HostHandler handler, XLA_FFI_CallFrame* frame) noexcept {
  static const auto* binding = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(RunCurrentHandler)
                                   .release();
  current_handler = handler;
  return binding->Call(frame);
}

}  // namespace jax_aclnn
