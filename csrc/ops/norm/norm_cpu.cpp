#include "ops/norm/norm.h"
#include "row/engine_cpu.h"

namespace ditfuse {

void run_cpu(const RmsNorm& norm) { run_rows(norm); }

void run_cpu(const FusedNorm& norm) {
  if (norm.residual.present()) return run_rows(FusedNormProgram<true, true>{norm});
  run_rows(FusedNormProgram<false, true>{norm});
}

}  // namespace ditfuse
