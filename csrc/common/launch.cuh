// Launching a kernel so that its start overlaps the end of the one before it.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/operand.h"
#include "common/stream.h"
#include "common/variant.h"

namespace ditfuse {

// Every thread of every kernel calls this before it touches global memory. Only then is the next
// kernel let in, so that it can never run ahead of the one before ours.
DITFUSE_DEVICE void wait_for_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class... Parameters>
void launch(Variant& variant, void (*kernel)(Parameters...), int64_t blocks, dim3 threads,
            const Stream& stream, const Parameters&... arguments) {
  if (blocks > kMaxRows) {
    throw std::runtime_error(
        "ditfuse: a launch is limited to 2^31 - 1 thread blocks, and this needs " +
        std::to_string(blocks));
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = threads;
  config.stream = static_cast<cudaStream_t>(stream.handle);
  config.attrs = &overlap;
  config.numAttrs = stream.overlaps_launches ? 1 : 0;
  void* pointers[] = {const_cast<Parameters*>(&arguments)...};
  const cudaError_t error = cudaLaunchKernelExC(&config, reinterpret_cast<void*>(kernel), pointers);
  if (error != cudaSuccess) {
    cudaGetLastError();
    throw std::runtime_error(std::string("ditfuse: CUDA error at launch: ") +
                             cudaGetErrorString(error));
  }
  variant.count_launch();
}

}  // namespace ditfuse
