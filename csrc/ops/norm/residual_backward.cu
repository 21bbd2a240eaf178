#include "backward/engine.cuh"
#include "ops/norm/backward.h"

namespace ditfuse {

void run_residual_norm(const Backward<NormBackward>& job, const Stream& stream) {
  launch_backward(NormBackwardProgram<true>{job.parameters, {}}, job.pass, job.totals,
                  job.parameters.grad_y.dtype, stream);
}

}  // namespace ditfuse
