#include "ops/activation/activation.h"

#include "map/engine.cuh"

namespace ditfuse {

void run_cuda(const Activation& op, const Stream& stream) {
  if (op.b.present()) return launch_map(ActivationProgram<true>{op}, op.a.dtype, stream);
  launch_map(ActivationProgram<false>{op}, op.a.dtype, stream);
}

}  // namespace ditfuse
