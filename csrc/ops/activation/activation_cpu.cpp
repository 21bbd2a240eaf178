#include "engines/elementwise/engine_cpu.h"
#include "ops/activation/activation.h"

namespace ditfuse {

void run_cpu(const Activation& op) {
  with_constant(op.b.present(), [&](auto gated) { run_elementwise(ActivationProgram<gated>{op}); });
}

void run_cpu(const ActivationBackward& op) {
  with_constant(op.b.present(),
                [&](auto gated) { run_elementwise(ActivationBackwardProgram<gated>{op}); });
}

}  // namespace ditfuse
