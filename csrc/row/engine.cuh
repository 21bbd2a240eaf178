// The row engine on CUDA.
#pragma once

#include "common/launch.cuh"
#include "row/engine.h"
#include "row/plan.h"
#include "row/team.cuh"

namespace ditfuse {

template <class Program, class Team, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads) row_kernel(const __grid_constant__ Program program) {
  const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  const bool has_row = row < program.rows;
  const int width = has_row ? program.width : 0;
  Team team;
  wait_for_previous_kernel();
  normalize_row(program, team, has_row ? row : 0, width);
}

template <class Team, int kMaxThreads, class Program>
void launch_row_kernel(const Program& program, int lanes, const Stream& stream) {
  const int rows = rows_per_block(lanes);
  launch(cuda_variant<Program, typename Team::Tile>, row_kernel<Program, Team, kMaxThreads>,
         ceil_div(program.rows, rows), dim3(lanes, rows), stream, program);
}

template <class T, int kPacks, class Program>
void launch_packed_rows(const Program& program, int lanes, const Stream& stream) {
  using Team = HoldingTeam<PackedTile<T, kPackBytes / sizeof(T), kPacks>>;
  launch_row_kernel<Team, max_lanes(kPacks)>(program, lanes, stream);
}

template <class Program>
void launch_rows(const Program& program, const Stream& stream) {
  const DType dtype = program.x.dtype;
  const int size = info(dtype).size;
  const RowPlan plan = plan_row(program.width, size, program.packable(kPackBytes / size));
  if (plan.packs == 0) {
    using Team = LoopingTeam<StridedTile<kStridedElements>>;
    return launch_row_kernel<Team, kMaxStridedLanes>(program, plan.lanes, stream);
  }
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    if (plan.packs == 2) return launch_packed_rows<T, 2>(program, plan.lanes, stream);
    if (plan.packs == 3) return launch_packed_rows<T, 3>(program, plan.lanes, stream);
    return launch_packed_rows<T, 4>(program, plan.lanes, stream);
  });
}

}  // namespace ditfuse
