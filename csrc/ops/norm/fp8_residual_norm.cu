#include "ops/norm/launch.cuh"

namespace ditfuse {

template void launch_fused_norm<true>(const FusedNorm<Fp8Rows>&, const Stream&);

}  // namespace ditfuse
