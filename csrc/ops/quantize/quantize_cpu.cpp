#include "engines/row/engine_cpu.h"
#include "ops/quantize/quantize.h"

namespace ditfuse {

void run_cpu(const Quantize& op) {
  with_constant(op.b.present(), [&](auto gated) { run_rows(QuantizeProgram<gated>{op}, op.seam); });
}

}  // namespace ditfuse
