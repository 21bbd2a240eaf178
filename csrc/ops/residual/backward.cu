#include "ops/residual/backward.h"

#include "backward/engine.cuh"

namespace ditfuse {

void run_cuda(const Backward<GatedSumBackward>& job, const Stream& stream) {
  launch_backward(GatedSumBackwardProgram{job.parameters, {}}, job.pass, job.totals,
                  job.parameters.lead().dtype, stream);
}

}  // namespace ditfuse
