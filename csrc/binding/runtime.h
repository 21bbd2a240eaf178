// The state of a CUDA device. module.cpp includes this too, so it must not include PyTorch's
// headers.
#pragma once

#include "common/stream.h"

namespace ditfuse {

// Cached for each device. A temporary error is thrown and not cached, so the next call tries again.
const CudaSupport& cuda_support(int device);

// The current stream; throws when this build cannot run on the device.
Stream current_stream(int device);

}  // namespace ditfuse
