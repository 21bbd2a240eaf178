#include "backward/engine_cpu.h"
#include "ops/norm/backward.h"

namespace ditfuse {

void run_cpu(const Backward<NormBackward>& job) {
  if (job.parameters.residual.present()) {
    return run_backward<kLongTile>(NormBackwardProgram<true>{job.parameters, {}}, job.pass,
                                   job.totals);
  }
  run_backward<kLongTile>(NormBackwardProgram<false>{job.parameters, {}}, job.pass, job.totals);
}

}  // namespace ditfuse
