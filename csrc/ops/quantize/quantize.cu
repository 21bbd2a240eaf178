#include "ops/quantize/quantize.h"

#include "engines/row/engine.cuh"

namespace ditfuse {

void run_cuda(const Quantize& op, const Stream& stream) {
  with_constant(op.b.present(), [&](auto gated) {
    using Program = QuantizeProgram<gated>;
    launch_rounded_rows<Program::kVectors>(Program{op}, stream);
  });
}

}  // namespace ditfuse
