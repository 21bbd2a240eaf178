#include "ops/residual/residual.h"

#include "map/engine.cuh"

namespace ditfuse {

void run_cuda(const GatedResidual& op, const Stream& stream) {
  if (op.has_tables()) return launch_map(GatedResidualProgram<true>{op}, op.out.dtype, stream);
  launch_map(GatedResidualProgram<false>{op}, op.out.dtype, stream);
}

}  // namespace ditfuse
