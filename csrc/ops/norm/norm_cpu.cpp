#include "engines/backward/engine_cpu.h"
#include "ops/norm/backward.h"
#include "ops/norm/norm.h"

namespace ditfuse {

void run_cpu(const RmsNorm& norm) { run_rows(norm); }

void run_cpu(const FusedNorm& norm) {
  with_constant(norm.residual.present(),
                [&](auto residual) { run_rows(FusedNormProgram<residual, true>{norm}); });
}

void run_cpu(const Backward<NormBackward>& job) {
  with_constant(job.op.residual.present(), [&](auto residual) {
    run_backward<kLongTile>(NormBackwardProgram<residual>{job.op}, job);
  });
}

}  // namespace ditfuse
