#include "engines/backward/engine_cpu.h"
#include "engines/elementwise/engine_cpu.h"
#include "ops/residual/residual.h"

namespace ditfuse {

void run_cpu(const GatedResidual& op) {
  with_constant(op.needs_table_program(),
                [&](auto tables) { run_elementwise(GatedResidualProgram<tables>{op}); });
}

void run_cpu(const Backward<GatedResidualBackward>& job) {
  run_backward<kShortTile>(GatedResidualBackwardProgram{job.op}, job);
}

}  // namespace ditfuse
