// What CUDA's errors mean for the user. It needs no CUDA headers, so every build can test it.
#pragma once

#include <string>

namespace ditfuse {

// The values of cudaError_t that have a meaning of their own. probe.cu checks them.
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

// `task` says what was being done, as kLoadingKernels does.
[[noreturn]] void throw_cuda_error(const CudaError& error, const char* task);

// Whether the error says that the card has no code to run, for which the cure names the card.
bool lacks_code(const CudaError& error);

// Why this build will never load on the card, with the cure. An error that may pass is thrown.
std::string permanent_problem(const CudaError& error, const Card& card, int toolkit_major);

}  // namespace ditfuse
