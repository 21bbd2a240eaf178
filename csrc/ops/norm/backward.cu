#include "ops/norm/specialized_backward.cuh"

namespace ditfuse {

void run_cuda(const Backward<NormBackward>& job, const Stream& stream) {
  if (job.op.residual.present()) return run_cuda_with_residual(job, stream);
  launch_backward<SpecializedNormBackward<false>, SpecializedNormBackward<false, false, true>>(
      NormBackwardProgram<false>{job.op}, job, stream);
}

}  // namespace ditfuse
