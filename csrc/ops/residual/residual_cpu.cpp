#include "map/engine_cpu.h"
#include "ops/residual/residual.h"

namespace ditfuse {

void run_cpu(const GatedResidual& op) {
  if (op.has_tables()) return run_map(GatedResidualProgram<true>{op});
  run_map(GatedResidualProgram<false>{op});
}

}  // namespace ditfuse
