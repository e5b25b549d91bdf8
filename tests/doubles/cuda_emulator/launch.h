// What the driver and a compiled kernel agree on. Kernels have no standard headers.
#pragma once

namespace cuda_emulator {

// A thread's place is six digits, lowest first: x, y and z in its block, then those of the block.
// Adding `step` to `first` again and again, with carries, visits each of the `count` places once.
struct Launch {
  unsigned sizes[6], first[6], step[6];
  unsigned long long count;
  const long long* parameters;
  void (*fault)(int status, const char* what, const char* file, unsigned line);  // Never returns.
};

struct Entry {
  int parameter_count;
  const bool* is_pointer;
  void (*run)(const Launch&);
};

}  // namespace cuda_emulator
