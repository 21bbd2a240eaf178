#pragma once

// DITFUSE_HOST_DEVICE marks code that both the CPU and the CUDA kernels run. DITFUSE_NO_EXEC_CHECK
// goes before such a template when host code passes it a host-only lambda, which nvcc would
// otherwise reject.
#ifdef __CUDACC__
#define DITFUSE_HOST_DEVICE __host__ __device__ __forceinline__
#define DITFUSE_DEVICE __device__ __forceinline__
#define DITFUSE_NO_EXEC_CHECK _Pragma("nv_exec_check_disable")
#else
#define DITFUSE_HOST_DEVICE inline
#define DITFUSE_NO_EXEC_CHECK
#endif

#ifdef __CUDA_ARCH__
#define DITFUSE_UNROLL _Pragma("unroll")
#define DITFUSE_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define DITFUSE_UNROLL
#define DITFUSE_DO_NOT_UNROLL
#endif

// For a short loop inside one that the CPU vectorises, which it can do only if this one is gone.
#ifdef __CUDACC__
#define DITFUSE_UNROLL_ON_CPU_TOO DITFUSE_UNROLL
#else
#define DITFUSE_UNROLL_ON_CPU_TOO _Pragma("GCC unroll 8")
#endif
