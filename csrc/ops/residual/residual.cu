#include "ops/residual/residual.h"

#include "map/transposed.cuh"

namespace ditfuse {

void run_cuda(const GatedResidual& op, const Stream& stream) {
  const auto launch_as = [&](const auto& program) {
    if (const Operand* input = op.transposed_input())
      return launch_transposed(program, *input, stream);
    launch_map(program, op.out.dtype, stream);
  };
  if (op.has_tables()) return launch_as(GatedResidualProgram<true>{op});
  launch_as(GatedResidualProgram<false>{op});
}

}  // namespace ditfuse
