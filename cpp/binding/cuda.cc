#include "binding/cuda.h"

#include "binding/frame.h"
#include "cuda/handlers.h"

namespace jax_aclnn {
namespace {

class XlaDeviceCall final : public FrameCall<cuda::DeviceCall> {
 public:
  XlaDeviceCall(void* stream, const Frame& frame) : FrameCall(frame), stream_(stream) {}

  void* stream() const override { return stream_; }

 private:
  void* stream_;
};

template <ffi::ExecutionStage kStage = ffi::ExecutionStage::kExecute>
auto* BindToStream(void (*handler)(const cuda::DeviceCall&),
                   std::initializer_list<ffi::Traits> traits) {
  const auto run = [handler](void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                             ffi::Dictionary attributes) {
    return Catching(attributes,
                    [&] { handler(XlaDeviceCall(stream, {operands, results, attributes})); });
  };
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<void*>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(run, traits)
      .release();
}

}  // namespace

XLA_FFI_Error* CudaLoadEntryPoint(XLA_FFI_CallFrame* frame) noexcept {
  static const auto* binding = BindToStream<ffi::ExecutionStage::kInitialize>(cuda::Load, {});
  return binding->Call(frame);
}

XLA_FFI_Error* CudaLaunchEntryPoint(XLA_FFI_CallFrame* frame) noexcept {
  static const auto* binding = BindToStream(cuda::Launch, {ffi::Traits::kCmdBufferCompatible});
  return binding->Call(frame);
}

XLA_FFI_Error* CudaReportEntryPoint(XLA_FFI_CallFrame* frame) noexcept {
  static const auto* binding = BindToStream(cuda::Report, {});
  return binding->Call(frame);
}

}  // namespace jax_aclnn
