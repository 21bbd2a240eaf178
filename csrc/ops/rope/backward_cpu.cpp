#include "backward/engine_cpu.h"
#include "ops/rope/backward.h"

namespace ditfuse {

void run_cpu(const Backward<RopeBackward>& job) {
  run_backward<kShortTile>(GeneralRopeBackward{job.parameters, {}}, job.pass, job.totals);
}

}  // namespace ditfuse
