#include "backward/engine.cuh"
#include "ops/norm/direct_backward.cuh"

namespace ditfuse {

void run_residual_norm(const Backward<NormBackward>& job, const Stream& stream) {
  launch_backward<DirectNormBackward<true, true>, DirectNormBackward<true>>(
      NormBackwardProgram<true>{job.parameters, {}}, job.pass, job.totals,
      job.parameters.grad_y.dtype, stream);
}

}  // namespace ditfuse
