#include <cuda_runtime.h>

#include <cstdlib>

#include "common/stream.h"

namespace ditfuse {
namespace {

__global__ void probe_kernel() {}

std::string describe(cudaError_t error) {
  const std::string cause = cudaGetErrorString(error);
  int device = 0;
  cudaDeviceProp card{};
  const bool lacks_code = error == cudaErrorNoKernelImageForDevice ||
                          error == cudaErrorInvalidDeviceFunction ||
                          error == cudaErrorUnsupportedPtxVersion;
  if (lacks_code && cudaGetDevice(&device) == cudaSuccess &&
      cudaGetDeviceProperties(&card, device) == cudaSuccess) {
    return "this build has no kernels for the " + std::string(card.name) + " (" + cause +
           "); reinstall ditfuse with TORCH_CUDA_ARCH_LIST=" + std::to_string(card.major) + "." +
           std::to_string(card.minor);
  }
  return "the driver cannot run this CUDA " + std::to_string(CUDART_VERSION / 1000) + " build (" +
         cause + "); update the driver, or reinstall ditfuse with a CUDA toolkit that it supports";
}

// Requested rows that wait among much more traffic than this are evicted before they are read.
int64_t lead_bytes() {
  constexpr int kLeadsInCache = 24;
  int device = 0, cache_bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&cache_bytes, cudaDevAttrL2CacheSize, device);
  return cache_bytes / kLeadsInCache;
}

}  // namespace

CudaSupport probe_cuda() {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (error != cudaSuccess) {
    cudaGetLastError();
    return {describe(error)};
  }
  // The code decides, not the card: code built for an older one has no wait and no request in it.
  if (attributes.ptxVersion < 90) return {};
  const char* const setting = std::getenv("DITFUSE_DEPENDENT_LAUNCH");
  return {"", !setting || std::string(setting) != "0", lead_bytes()};
}

}  // namespace ditfuse
