#include "map/engine_cpu.h"
#include "ops/activation/activation.h"

namespace ditfuse {

void run_cpu(const Activation& op) {
  if (op.b.present()) return run_map(ActivationProgram<true>{op});
  run_map(ActivationProgram<false>{op});
}

}  // namespace ditfuse
