#include "ops/norm/fused_norm.cuh"

namespace ditfuse {

void run_residual_norm(const FusedNorm& norm, const Stream& stream) {
  launch_fused_norm<true>(norm, stream);
}

}  // namespace ditfuse
