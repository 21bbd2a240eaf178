#include "ops/activation/backward.h"

#include "map/engine.cuh"

namespace ditfuse {

void run_cuda(const ActivationBackward& op, const Stream& stream) {
  if (op.b.present()) return launch_map(ActivationBackwardProgram<true>{op}, op.a.dtype, stream);
  launch_map(ActivationBackwardProgram<false>{op}, op.a.dtype, stream);
}

}  // namespace ditfuse
