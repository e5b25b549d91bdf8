// Makes a shared object for the host of the CUDA source `program.cu`.
#include "launch.h"

#define __forceinline__ inline __attribute__((always_inline))
#define __global__ __forceinline__
#define __device__
#define __launch_bounds__(threads)

static thread_local struct {
  unsigned x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;

__forceinline__ unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
__forceinline__ float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
extern "C" float sqrtf(float) noexcept;
extern "C" float powf(float, float) noexcept;

#include "program.cu"

namespace cuda_emulator {

static thread_local decltype(Launch::fault) fault;

// In place of the sanitizer's runtime, so that a fault fails one test and not the process.
struct Location {
  const char* file;
  unsigned line;
};
#define ON_FAULT(check, status, what)                                 \
  void check(const Location*) asm("__ubsan_handle_" #check "_abort"); \
  void check(const Location* at) { fault(status, what, at->file, at->line); }
ON_FAULT(type_mismatch_v1, 716, "misaligned address")
ON_FAULT(out_of_bounds, 700, "index outside an array")
ON_FAULT(add_overflow, 719, "signed overflow")
ON_FAULT(sub_overflow, 719, "signed overflow")
ON_FAULT(mul_overflow, 719, "signed overflow")
ON_FAULT(negate_overflow, 719, "signed overflow")
ON_FAULT(divrem_overflow, 719, "signed overflow")

// Left undefined for any type that a parameter must not have.
template <typename T>
struct Parameter;
template <typename T>
struct Parameter<T*> {
  static constexpr bool kIsPointer = true;
};
template <>
struct Parameter<long long> {
  static constexpr bool kIsPointer = false;
};

template <typename T>
T Take(const long long*& next) {
  return __builtin_bit_cast(T, *next++);
}

template <typename Signature>
struct Trampoline;
template <typename... T>
struct Trampoline<void(T...)> {
  static constexpr bool kIsPointer[] = {Parameter<T>::kIsPointer..., false};

  // A constructor, because only braces read their arguments in order.
  __forceinline__ Trampoline(const Launch& launch, T... parameters) {
    unsigned at[6];
    for (int d = 0; d < 6; ++d) at[d] = launch.first[d];
    for (auto left = launch.count; left; --left) {
      threadIdx = {at[0], at[1], at[2]};
      blockIdx = {at[3], at[4], at[5]};
      Kernel(parameters...);
      for (unsigned d = 0, carry = 0; d < 6; ++d) {
        at[d] += launch.step[d] + carry;
        carry = at[d] >= launch.sizes[d];
        at[d] -= carry * launch.sizes[d];
      }
    }
  }

  static void Run(const Launch& launch) {
    fault = launch.fault;
    blockDim = {launch.sizes[0], launch.sizes[1], launch.sizes[2]};
    gridDim = {launch.sizes[3], launch.sizes[4], launch.sizes[5]};
    [[maybe_unused]] const long long* next = launch.parameters;
    Trampoline{launch, Take<T>(next)...};
  }

  static constexpr Entry kEntry = {sizeof...(T), kIsPointer, Run};
};

extern "C" [[gnu::visibility("default")]] const Entry emulator_entry =
    Trampoline<decltype(Kernel)>::kEntry;

}  // namespace cuda_emulator
