#include "engines/elementwise/engine_cpu.h"
#include "ops/timestep/timestep.h"

namespace ditfuse {

void run_cpu(const TimestepEmbedding& op) { run_elementwise(op, op.group); }

}  // namespace ditfuse
