#include "engines/backward/engine_cpu.h"
#include "engines/elementwise/engine_cpu.h"
#include "ops/avx2_cpu.h"
#include "ops/residual/residual.h"

namespace ditfuse {

void run_cpu(const GatedResidual& op) {
  with_constant(op.needs_table_program(), [&](auto tables) {
    using Program = GatedResidualProgram<tables>;
    if (!try_avx2<Program>(op)) run_elementwise(Program{op});
  });
}

void run_cpu(const Backward<GatedResidualBackward>& job) {
  using Program = GatedResidualBackwardProgram;
  if (!try_avx2<Program>(job.op, job)) run_backward<kShortTile>(Program{job.op}, job);
}

}  // namespace ditfuse
