// What CUDA's errors mean for the user. It needs no CUDA headers, so every build can test it.
#pragma once

#include <string>

namespace ditfuse {

// The values of cudaError_t that get a message of their own. probe.cu checks the numbers against
// CUDA's.
enum CudaErrorCode : int {
  kMemoryAllocation = 2,
  kInsufficientDriver = 35,
  kCallRequiresNewerDriver = 36,
  kInvalidDeviceFunction = 98,
  kNoKernelImageForDevice = 209,
  kJitCompilerNotFound = 221,
  kUnsupportedPtxVersion = 222,
  kJitCompilationDisabled = 223,
};

struct CudaError {
  int code;
  std::string text;
};

struct Card {
  std::string name;
  std::string architecture;  // as TORCH_CUDA_ARCH_LIST spells it
};

inline constexpr const char* kLoadingKernels = "loading the kernels";

// `task` completes the sentence "CUDA error while ...".
[[noreturn]] void throw_cuda_error(const CudaError& error, const char* task);

// Whether the error means that this build has no machine code or usable PTX for the card.
bool lacks_code(const CudaError& error);

// A message that says why this build cannot run on the card and how to fix that. Throws instead if
// the error may be temporary, such as running out of memory.
std::string permanent_problem(const CudaError& error, const Card& card, int toolkit_major);

}  // namespace ditfuse
