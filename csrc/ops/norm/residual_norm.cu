#include "ops/norm/specialized.cuh"

namespace ditfuse {

void run_cuda_with_residual(const FusedNorm& norm, const Stream& stream) {
  launch_fused_norm<true>(norm, stream);
}

}  // namespace ditfuse
