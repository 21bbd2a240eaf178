#include "engines/backward/engine_cpu.h"
#include "ops/avx2_cpu.h"
#include "ops/rope/rope.h"

namespace ditfuse {

void run_cpu(const Rope& rope) {
  if (try_avx2<Rope>(rope)) return;
  cpu_variant<Rope>.count_launch();
  for (const RopeSide& side : rope.sides) {
    if (side.rows() == 0) continue;
    const int64_t width = int64_t{rope.head_size} * (side.across_heads ? side.heads : 1);
    parallel_for(side.rows(), width, [&](int64_t row) {
      CpuRowGroup<kShortTile> group;
      rope.run_row(group, side, static_cast<uint32_t>(row), true);
    });
  }
}

void run_cpu(const Backward<RopeBackward>& job) {
  using Program = GeneralRopeBackward;
  if (!try_avx2<Program>(job.op, job)) run_backward<kShortTile>(Program{job.op}, job);
}

}  // namespace ditfuse
