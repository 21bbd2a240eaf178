#pragma once

// DITFUSE_SHARED marks code that both the CPU and the CUDA kernels run.
#ifdef __CUDACC__
#define DITFUSE_SHARED __host__ __device__ __forceinline__
#define DITFUSE_DEVICE __device__ __forceinline__
#else
#define DITFUSE_SHARED inline
#endif

#ifdef __CUDA_ARCH__
#define DITFUSE_UNROLL _Pragma("unroll")
#define DITFUSE_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define DITFUSE_UNROLL
#define DITFUSE_DO_NOT_UNROLL
#endif
