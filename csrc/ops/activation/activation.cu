#include "ops/activation/activation.h"

#include "engines/elementwise/engine.cuh"

namespace ditfuse {

void run_cuda(const Activation& op, const Stream& stream) {
  with_constant(op.b.present(),
                [&](auto gated) { launch_elementwise(ActivationProgram<gated>{op}, stream); });
}

void run_cuda(const ActivationBackward& op, const Stream& stream) {
  with_constant(op.b.present(), [&](auto gated) {
    launch_elementwise(ActivationBackwardProgram<gated>{op}, stream);
  });
}

}  // namespace ditfuse
