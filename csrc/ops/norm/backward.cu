#include "ops/norm/direct_backward.cuh"

#include "backward/engine.cuh"

namespace ditfuse {

void run_cuda(const Backward<NormBackward>& job, const Stream& stream) {
  if (job.parameters.residual.present()) return run_residual_norm(job, stream);
  launch_backward<DirectNormBackward<false>>(NormBackwardProgram<false>{job.parameters, {}},
                                             job.pass, job.totals, job.parameters.grad_y.dtype,
                                             stream);
}

}  // namespace ditfuse
