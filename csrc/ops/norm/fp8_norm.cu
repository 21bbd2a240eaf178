#include "ops/norm/launch.cuh"

namespace ditfuse {

template void run_cuda(const RmsNorm<Fp8Rows>&, const Stream&);
template void launch_fused_norm<false>(const FusedNorm<Fp8Rows>&, const Stream&);

}  // namespace ditfuse
