#include "ops/norm/launch.cuh"

namespace ditfuse {

template void run_cuda(const RmsNorm<Operand>&, const Stream&);
template void launch_fused_norm<false>(const FusedNorm<Operand>&, const Stream&);

}  // namespace ditfuse
