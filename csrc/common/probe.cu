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

// Requested rows that wait among much more traffic than this are evicted before they are read.
int64_t lead_bytes() {
  constexpr int kLeadsInCache = 24;
  int cache_bytes = 0;
  check_cuda(cudaDeviceGetAttribute(&cache_bytes, cudaDevAttrL2CacheSize, current_device()),
             kLoadingKernels);
  return cache_bytes / kLeadsInCache;
}

}  // namespace

CudaSupport probe_cuda() {
  cudaFuncAttributes attributes{};
  const cudaError_t code = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (code != cudaSuccess) {
    const CudaError error = take_error(code);
    // A driver that is too old cannot be asked about the card either.
    const Card card = lacks_code(error) ? current_card() : Card{};
    return {permanent_problem(error, card, CUDART_VERSION / 1000)};
  }
  // The code decides, not the card: code built for an older one has no wait and no request in it.
  if (attributes.ptxVersion < 90) return {};
  const char* const setting = std::getenv("DITFUSE_DEPENDENT_LAUNCH");
  return {"", !setting || std::string(setting) != "0", lead_bytes()};
}

}  // namespace ditfuse
