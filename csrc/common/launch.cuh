// Launching a kernel so that its start overlaps the end of the one before it.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/cuda_errors.h"
#include "common/operand.h"
#include "common/stream.h"
#include "common/variant.h"

namespace ditfuse {

// Every kernel's first parameter, which `launch` supplies. In that place it shares a line of the
// constant cache with what a kernel reads before its wait.
struct Overlap {
  uint32_t allowed;
};

// Every thread of every kernel calls this before it touches global memory. Only then is the next
// kernel let in, so that it can never run ahead of the one before ours.
template <bool kLetsNextIn = true>
DITFUSE_DEVICE void wait_for_previous_kernel([[maybe_unused]] Overlap overlap) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if constexpr (kLetsNextIn) {
    // A predicate, because a branch would split the code that starts the first loads.
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p griddepcontrol.launch_dependents; }"
                 :
                 : "r"(overlap.allowed));
  }
#endif
}

// Has the compiler work an address out before the wait, where that costs a short kernel nothing.
DITFUSE_DEVICE Span settled(Span span) {
  asm volatile("" : "+l"(span.data));
  return span;
}

// Clears the error in the runtime, so that it is reported once.
inline CudaError take_error(cudaError_t code) {
  cudaGetLastError();
  return {code, cudaGetErrorString(code)};
}

inline void check_cuda(cudaError_t code, const char* task = "launching a kernel") {
  if (code != cudaSuccess) throw_cuda_error(take_error(code), task);
}

struct Block {
  Block(dim3 threads) : threads(threads) {}

  dim3 threads;
  int shared_bytes = 0;
};

// How many such blocks the current device runs at once; 0 if it lacks the shared memory.
template <class Kernel>
int resident_blocks(Kernel kernel, const Block& block) {
  constexpr int kStaticShared = 1024;  // more than any of our kernels declares
  constexpr int kSharedWithoutAsking = 48 * 1024;
  int device = 0, multiprocessors = 0, each = 0;
  check_cuda(cudaGetDevice(&device));
  if (block.shared_bytes + kStaticShared > kSharedWithoutAsking) {
    int most = 0;
    check_cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    most -= kStaticShared;
    if (block.shared_bytes > most) return 0;
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }
  check_cuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
      &each, kernel, block.threads.x * block.threads.y, block.shared_bytes));
  return multiprocessors * each;
}

template <class... Parameters>
void launch(Variant& variant, void (*kernel)(Overlap, Parameters...), int64_t blocks,
            const Block& block, const Stream& stream, const Parameters&... arguments) {
  if (blocks > kMaxRows) {
    throw std::runtime_error(
        "ditfuse: a launch is limited to 2^31 - 1 thread blocks, and this needs " +
        std::to_string(blocks));
  }
  Overlap overlap{stream.overlaps_launches};
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = block.threads;
  config.dynamicSmemBytes = block.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream.handle);
  config.attrs = &early_start;
  config.numAttrs = overlap.allowed ? 1 : 0;
  void* pointers[] = {&overlap, const_cast<Parameters*>(&arguments)...};
  check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<void*>(kernel), pointers));
  variant.count_launch();
}

}  // namespace ditfuse
