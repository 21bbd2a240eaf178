#include "map/engine_cpu.h"
#include "ops/residual/residual.h"

namespace ditfuse {

void run_cpu(const GatedResidual& op) { run_map(GatedResidualProgram<true>{op}); }

}  // namespace ditfuse
