#include "common/cuda_errors.h"

#include <stdexcept>

namespace ditfuse {

void throw_cuda_error(const CudaError& error, const char* task) {
  // The Python functions turn this message into torch.OutOfMemoryError.
  if (error.code == kMemoryAllocation) {
    throw std::runtime_error(std::string("ditfuse: out of memory for ") + task);
  }
  throw std::runtime_error(std::string("ditfuse: CUDA error while ") + task + ": " + error.text);
}

bool lacks_code(const CudaError& error) {
  return error.code == kNoKernelImageForDevice || error.code == kInvalidDeviceFunction ||
         error.code == kJitCompilerNotFound || error.code == kJitCompilationDisabled ||
         error.code == kUnsupportedPtxVersion;
}

std::string permanent_problem(const CudaError& error, const Card& card, int toolkit_major) {
  const std::string cause = " (" + error.text + "); ";
  const std::string rebuild = "reinstall ditfuse with TORCH_CUDA_ARCH_LIST=" + card.architecture;
  if (error.code == kUnsupportedPtxVersion) {
    return "the driver is too old to compile this build's PTX for the " + card.name + cause +
           "update the driver, or " + rebuild;
  }
  if (lacks_code(error)) return "this build has no kernels for the " + card.name + cause + rebuild;
  if (error.code == kInsufficientDriver || error.code == kCallRequiresNewerDriver) {
    return "the driver cannot run this CUDA " + std::to_string(toolkit_major) + " build" + cause +
           "update the driver, or reinstall ditfuse with a CUDA toolkit that it supports";
  }
  throw_cuda_error(error, kLoadingKernels);
}

}  // namespace ditfuse
