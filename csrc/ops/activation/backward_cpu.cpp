#include "map/engine_cpu.h"
#include "ops/activation/backward.h"

namespace ditfuse {

void run_cpu(const ActivationBackward& op) {
  if (op.b.present()) return run_map(ActivationBackwardProgram<true>{op});
  run_map(ActivationBackwardProgram<false>{op});
}

}  // namespace ditfuse
