#include "engines/backward/engine_cpu.h"
#include "ops/norm/backward.h"
#include "ops/norm/norm.h"

namespace ditfuse {

template <class Output>
void run_cpu(const RmsNorm<Output>& norm) {
  run_rows(norm);
}

template <class Output>
void run_cpu(const FusedNorm<Output>& norm) {
  with_constant(norm.residual.present(), [&](auto residual) {
    if (norm.has_tables()) return run_rows(FusedNormProgram<Output, residual, true>{norm});
    run_rows(FusedNormProgram<Output, residual, false>{norm});
  });
}

template void run_cpu(const RmsNorm<Operand>&);
template void run_cpu(const RmsNorm<Fp8Rows>&);
template void run_cpu(const FusedNorm<Operand>&);
template void run_cpu(const FusedNorm<Fp8Rows>&);

void run_cpu(const Backward<NormBackward>& job) {
  with_constant(job.op.residual.present(), [&](auto residual) {
    run_backward<kLongTile>(NormBackwardProgram<residual>{job.op}, job);
  });
}

}  // namespace ditfuse
