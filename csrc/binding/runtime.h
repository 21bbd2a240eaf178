// The state of a CUDA device, for the bindings and the Python module alike. No PyTorch headers.
#pragma once

#include "common/stream.h"

namespace ditfuse {

// Remembered for each device. An error that may pass is thrown, and the next call asks again.
const CudaSupport& cuda_support(int device);

// The current stream; throws when this build cannot run on the device.
Stream current_stream(int device);

}  // namespace ditfuse
