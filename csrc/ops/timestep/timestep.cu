#include "ops/timestep/timestep.h"

#include "engines/elementwise/engine.cuh"

namespace ditfuse {

void run_cuda(const TimestepEmbedding& op, const Stream& stream) {
  // A small embedding is limited by latency, which is lowest with one frequency a thread.
  constexpr int64_t kSmall = 1 << 15;
  if (op.timesteps * op.width < kSmall || !op.packable(4)) {
    return launch_elementwise_kernel<ElementTile<1>>(op, stream);
  }
  with_float_type(op.sines.dtype, [&](auto type) {
    launch_elementwise_kernel<PackedTile<decltype(type), 4, 1>>(op, stream);
  });
}

}  // namespace ditfuse
