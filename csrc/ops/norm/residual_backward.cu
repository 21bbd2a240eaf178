#include "ops/norm/specialized_backward.cuh"

namespace ditfuse {

void run_cuda_with_residual(const Backward<NormBackward>& job, const Stream& stream) {
  launch_backward<SpecializedNormBackward<true, true>, SpecializedNormBackward<true>>(
      NormBackwardProgram<true>{job.op}, job, stream);
}

}  // namespace ditfuse
