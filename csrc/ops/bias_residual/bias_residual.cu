#include "ops/bias_residual/bias_residual.h"

#include "engines/elementwise/engine.cuh"

namespace ditfuse {

void run_cuda(const BiasResidual& op, const Stream& stream) { launch_elementwise(op, stream); }

}  // namespace ditfuse
