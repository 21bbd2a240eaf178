// What a CUDA launcher needs to know, without CUDA's headers.
#pragma once

#include <cstdint>
#include <string>

namespace ditfuse {

struct Stream {
  void* handle;
  bool overlaps_launches;  // programmatic dependent launch, from sm_90 on
  int64_t prefetch_bytes;  // how far ahead RowPrefetch reaches; 0 before sm_90
};

struct CudaSupport {
  std::string problem;  // empty when this build's kernels run on the device
  bool overlaps_launches = false;
  int64_t prefetch_bytes = 0;
};

// Asks the driver about the current device. A permanent failure is returned in `problem`, and any
// other is thrown.
CudaSupport probe_cuda();

}  // namespace ditfuse
