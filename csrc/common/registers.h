// How many registers a CUDA kernel may use.
#pragma once

#include "common/macros.h"

namespace ditfuse {

inline constexpr int kRegistersPerSm = 65536;

// The programs' caps are the least with which they do not spill on sm_90. The same source needs a
// few more on other architectures. Host code must not branch on this, because it sees no
// architecture.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
inline constexpr int kSpareRegisters = 8;
#else
inline constexpr int kSpareRegisters = 0;
#endif

// A program for which that is not enough specializes this.
template <class Program>
inline constexpr int kSpareRegistersOf = kSpareRegisters;

// Lowers `wanted` until a block of `max_threads` fits on an SM. Registers are allocated in eights.
constexpr DITFUSE_HOST_DEVICE int limit_registers(int wanted, int max_threads) {
  const int fitting = kRegistersPerSm / max_threads / 8 * 8, most = fitting < 255 ? fitting : 255;
  return wanted < most ? wanted : most;
}

// For __maxnreg__.
template <class Program>
constexpr DITFUSE_HOST_DEVICE int register_cap(int wanted, int max_threads) {
  return limit_registers(wanted + kSpareRegistersOf<Program>, max_threads);
}

}  // namespace ditfuse
