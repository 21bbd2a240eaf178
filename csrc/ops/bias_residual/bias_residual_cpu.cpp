#include "engines/elementwise/engine_cpu.h"
#include "ops/avx2_cpu.h"
#include "ops/bias_residual/bias_residual.h"

namespace ditfuse {

void run_cpu(const BiasResidual& op) {
  if (!try_avx2<BiasResidual>(op)) run_elementwise(op);
}

}  // namespace ditfuse
