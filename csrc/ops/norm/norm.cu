#include "ops/norm/specialized.cuh"

namespace ditfuse {

void run_cuda(const RmsNorm& norm, const Stream& stream) {
  launch_rows<SpecializedRmsNorm>(norm, stream);
}

void run_cuda(const FusedNorm& norm, const Stream& stream) {
  if (norm.residual.present()) return run_cuda_with_residual(norm, stream);
  launch_fused_norm<false>(norm, stream);
}

}  // namespace ditfuse
