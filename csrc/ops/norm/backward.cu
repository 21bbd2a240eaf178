#include "ops/norm/backward.h"

#include "backward/engine.cuh"

namespace ditfuse {

void run_cuda(const Backward<NormBackward>& job, const Stream& stream) {
  if (job.parameters.residual.present()) return run_residual_norm(job, stream);
  launch_backward(NormBackwardProgram<false>{job.parameters, {}}, job.pass, job.totals,
                  job.parameters.grad_y.dtype, stream);
}

}  // namespace ditfuse
