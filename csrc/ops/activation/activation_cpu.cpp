#include "engines/elementwise/engine_cpu.h"
#include "ops/activation/activation.h"
#include "ops/avx2_cpu.h"

namespace ditfuse {

void run_cpu(const Activation& op) {
  with_constant(op.b.present(), [&](auto gated) {
    using Program = ActivationProgram<gated>;
    if (!try_avx2<Program>(op)) run_elementwise(Program{op});
  });
}

void run_cpu(const ActivationBackward& op) {
  with_constant(op.b.present(), [&](auto gated) {
    using Program = ActivationBackwardProgram<gated>;
    if (!try_avx2<Program>(op)) run_elementwise(Program{op});
  });
}

}  // namespace ditfuse
