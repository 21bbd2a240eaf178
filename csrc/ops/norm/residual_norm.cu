#include "ops/norm/launch.cuh"

namespace ditfuse {

template void launch_fused_norm<true>(const FusedNorm<Operand>&, const Stream&);

}  // namespace ditfuse
