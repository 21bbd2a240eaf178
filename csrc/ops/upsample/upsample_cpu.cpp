#include "engines/elementwise/engine_cpu.h"
#include "ops/upsample/upsample.h"

namespace ditfuse {

void run_cpu(const Upsample& op) {
  run_elementwise(op, op.copies[0].size * op.copies[1].size * op.copies[2].size);
}

}  // namespace ditfuse
