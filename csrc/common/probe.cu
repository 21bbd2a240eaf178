#include <cuda_runtime.h>

#include <cstdlib>

#include "common/launch.cuh"

namespace ditfuse {
namespace {

__global__ void probe_kernel() {}

constexpr bool same(int ours, cudaError_t theirs) { return ours == theirs; }

static_assert(same(kMemoryAllocation, cudaErrorMemoryAllocation) &&
              same(kInsufficientDriver, cudaErrorInsufficientDriver) &&
              same(kCallRequiresNewerDriver, cudaErrorCallRequiresNewerDriver) &&
              same(kInvalidDeviceFunction, cudaErrorInvalidDeviceFunction) &&
              same(kNoKernelImageForDevice, cudaErrorNoKernelImageForDevice) &&
              same(kJitCompilerNotFound, cudaErrorJitCompilerNotFound) &&
              same(kUnsupportedPtxVersion, cudaErrorUnsupportedPtxVersion) &&
              same(kJitCompilationDisabled, cudaErrorJitCompilationDisabled));

int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), kLoadingKernels);
  return device;
}

Card current_card() {
  cudaDeviceProp card{};
  check_cuda(cudaGetDeviceProperties(&card, current_device()), kLoadingKernels);
  return {card.name, std::to_string(card.major) + "." + std::to_string(card.minor)};
}

// How far ahead to prefetch into L2. On an H100, 1 to 4 MB perform alike, and 8 MB is 10% slower
// because rows are evicted before they are read.
int64_t prefetch_bytes() {
  constexpr int kWindowsInCache = 24;
  int cache_bytes = 0;
  check_cuda(cudaDeviceGetAttribute(&cache_bytes, cudaDevAttrL2CacheSize, current_device()),
             kLoadingKernels);
  return cache_bytes / kWindowsInCache;
}

}  // namespace

CudaSupport probe_cuda() {
  cudaFuncAttributes attributes{};
  const cudaError_t code = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (code != cudaSuccess) {
    const CudaError error = take_error(code);
    // Only these messages name the card. A driver that is too old would fail that query as well.
    const Card card = lacks_code(error) ? current_card() : Card{};
    return {permanent_problem(error, card, CUDART_VERSION / 1000)};
  }
  // What counts is the architecture that the code was built for, not the card: code built for one
  // before sm_90 contains neither the wait for the previous kernel nor the bulk prefetch.
  if (attributes.ptxVersion < 90) return {};
  const char* const setting = std::getenv("DITFUSE_DEPENDENT_LAUNCH");
  return {"", !setting || std::string(setting) != "0", prefetch_bytes()};
}

}  // namespace ditfuse
