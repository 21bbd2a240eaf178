#include "backward/engine_cpu.h"
#include "ops/residual/backward.h"

namespace ditfuse {

void run_cpu(const Backward<GatedSumBackward>& job) {
  run_backward<kShortTile>(GatedSumBackwardProgram{job.parameters, {}}, job.pass, job.totals);
}

}  // namespace ditfuse
