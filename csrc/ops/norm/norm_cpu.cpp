#include "engines/backward/engine_cpu.h"
#include "ops/avx2_cpu.h"
#include "ops/norm/backward.h"
#include "ops/norm/norm.h"

namespace ditfuse {

template <class Output>
void run_cpu(const RmsNorm<Output>& norm) {
  if (!try_avx2<RmsNorm<Output>>(norm)) run_rows(norm);
}

template <class Output>
void run_cpu(const FusedNorm<Output>& norm) {
  with_constant(norm.residual.present(), [&](auto residual) {
    constexpr bool kResidual = residual;
    with_constant(norm.has_tables(), [&](auto tables) {
      using Program = FusedNormProgram<Output, kResidual, tables>;
      if (!try_avx2<Program>(norm)) run_rows(Program{norm});
    });
  });
}

template void run_cpu(const RmsNorm<Operand>&);
template void run_cpu(const RmsNorm<Fp8Rows>&);
template void run_cpu(const FusedNorm<Operand>&);
template void run_cpu(const FusedNorm<Fp8Rows>&);

void run_cpu(const Backward<NormBackward>& job) {
  with_constant(job.op.residual.present(), [&](auto residual) {
    using Program = NormBackwardProgram<residual>;
    if (!try_avx2<Program>(job.op, job)) run_backward<kLongTile>(Program{job.op}, job);
  });
}

}  // namespace ditfuse
