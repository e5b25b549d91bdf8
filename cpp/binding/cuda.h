// Presents the handlers of cuda/handlers.h to XLA's typed FFI.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jax_aclnn {

XLA_FFI_Error* CudaLoadEntryPoint(XLA_FFI_CallFrame* frame) noexcept;
XLA_FFI_Error* CudaLaunchEntryPoint(XLA_FFI_CallFrame* frame) noexcept;
XLA_FFI_Error* CudaReportEntryPoint(XLA_FFI_CallFrame* frame) noexcept;

}  // namespace jax_aclnn
