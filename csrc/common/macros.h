#pragma once

// DITFUSE_SHARED marks code that both the CPU and the CUDA kernels run. DITFUSE_ANY_CALLER
// goes before such a template if host code hands it functions of its own.
#ifdef __CUDACC__
#define DITFUSE_SHARED __host__ __device__ __forceinline__
#define DITFUSE_DEVICE __device__ __forceinline__
#define DITFUSE_ANY_CALLER _Pragma("nv_exec_check_disable")
#else
#define DITFUSE_SHARED inline
#define DITFUSE_ANY_CALLER
#endif

#ifdef __CUDA_ARCH__
#define DITFUSE_UNROLL _Pragma("unroll")
#define DITFUSE_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define DITFUSE_UNROLL
#define DITFUSE_DO_NOT_UNROLL
#endif
