#include "ops/norm/fused_norm.cuh"

namespace ditfuse {

void run_cuda(const RmsNorm& norm, const Stream& stream) {
  launch_rows<DirectRmsNorm>(norm, stream);
}

void run_cuda(const FusedNorm& norm, const Stream& stream) {
  if (norm.residual.present()) return run_residual_norm(norm, stream);
  launch_fused_norm<false>(norm, stream);
}

}  // namespace ditfuse
