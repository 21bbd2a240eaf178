// Kernel launches. On sm_90 and later they are programmatic dependent launches: a kernel may start
// while the previous one in the stream is still running, compute its addresses, and then wait for
// that kernel to finish.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/cuda_errors.h"
#include "common/operand.h"
#include "common/stream.h"
#include "common/variant.h"

namespace ditfuse {

// Whether this kernel may let the next one start early. `launch` passes it as every kernel's first
// parameter, so that it is in the same constant-cache line as the other parameters that the kernel
// reads first, and costs no extra cache miss.
struct Overlap {
  uint32_t allowed;
};

// Every thread of every kernel must call this before it touches global memory. It waits until the
// previous kernel has finished, and only then allows the next kernel to start. In the other order,
// the next kernel, which may belong to another library, could run alongside the previous one.
template <bool kReleasesNext = true>
DITFUSE_DEVICE void wait_for_previous_kernel([[maybe_unused]] Overlap overlap) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if constexpr (kReleasesNext) {
    // Predicated instead of branched on, because a branch would end the basic block and keep the
    // compiler from scheduling the first loads early.
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p griddepcontrol.launch_dependents; }"
                 :
                 : "r"(overlap.allowed));
  }
#endif
}

// Forces the compiler to compute an address here instead of at its first use. Before
// wait_for_previous_kernel, that arithmetic overlaps the previous kernel and is free.
DITFUSE_DEVICE Span precomputed(Span span) {
  asm volatile("" : "+l"(span.data));
  return span;
}

// Also clears the runtime's last error, so that a later call does not report it again.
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

// No kernel that is passed to the next two functions declares more static shared memory than this.
inline constexpr int kStaticShared = 1024;

inline bool needs_opt_in(const Block& block) {
  return block.shared_bytes + kStaticShared > 48 * 1024;
}

// How many such blocks the current device can run at once, or 0 if a block needs more shared memory
// than it has. Opts the kernel in to more than 48 KB where needed.
template <class Kernel>
int resident_blocks(Kernel kernel, const Block& block) {
  int device = 0, multiprocessors = 0, each = 0;
  check_cuda(cudaGetDevice(&device));
  if (needs_opt_in(block)) {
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
