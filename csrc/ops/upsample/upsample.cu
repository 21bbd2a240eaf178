#include "ops/upsample/upsample.h"

#include "engines/elementwise/engine.cuh"

namespace ditfuse {

void run_cuda(const Upsample& op, const Stream& stream) { launch_elementwise(op, stream); }

}  // namespace ditfuse
