#include "ops/residual/residual.h"

#include "engines/backward/engine.cuh"
#include "engines/elementwise/transposed.cuh"

namespace ditfuse {

void run_cuda(const GatedResidual& op, const Stream& stream) {
  with_constant(op.needs_table_program(), [&](auto tables) {
    const GatedResidualProgram<tables> program{op};
    if (const Operand* input = op.transposed_input())
      return launch_transposed(program, *input, stream);
    launch_elementwise(program, stream);
  });
}

void run_cuda(const Backward<GatedResidualBackward>& job, const Stream& stream) {
  launch_backward(GatedResidualBackwardProgram{job.op}, job, stream);
}

}  // namespace ditfuse
