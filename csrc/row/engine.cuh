// The row engine on CUDA.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/lead.cuh"
#include "row/engine.h"
#include "row/plan.h"
#include "row/team.cuh"

namespace ditfuse {

// Without a limit the compiler takes more registers than leave enough rows in flight.
template <class Program, class Team, int kRegisters>
__global__ void __maxnreg__(kRegisters)
    row_kernel(uint32_t lead, const __grid_constant__ Program program) {
  const uint32_t number = blockIdx.x * blockDim.y + threadIdx.y;
  const bool has_row = number < program.rows;
  const int width = has_row ? program.width : 0;
  const auto row = program.locate(has_row ? number : 0);
  Team team;
  wait_for_previous_kernel();
  if (number + lead < program.rows && threadIdx.x == 0) {
    program.each_input([&](const Operand& input) {
      if (input.streams()) request_columns(input.row(number + lead), program.width);
    });
  }
  normalize_row(program, team, row, width);
  finish_prefetches();
}

template <class Team, int kWantedRegisters, int kMaxLanes, class Program>
void launch_row_kernel(const Program& program, int lanes, const Stream& stream) {
  constexpr int kRegisters = std::min({kWantedRegisters, kBlockRegisters / kMaxLanes, 255});
  const int rows = rows_per_block(lanes);
  Block block{dim3(lanes, rows)};
  block.shared_bytes = lanes * rows * Team::Tile::kPrefetchWords * sizeof(uint32_t);
  const uint32_t lead = plan_lead(program.rows, streamed_bytes(program), stream);
  launch(cuda_variant<Program, typename Team::Tile>, row_kernel<Program, Team, kRegisters>,
         ceil_div(program.rows, rows), block, stream, lead, program);
}

template <class T, int kPacks, class Program>
void launch_packed_rows(const Program& program, int lanes, const Stream& stream) {
  using Tile = PackedTile<T, kPackBytes / sizeof(T), kPacks>;
  launch_row_kernel<HoldingTeam<Tile>, Program::registers(kPacks), max_lanes(Tile::kSize)>(
      program, lanes, stream);
}

template <class Program>
void launch_unpacked_rows(const Program& program, const RowPlan& plan, const Stream& stream) {
  // A thread's elements take a register each, as four vectors would.
  constexpr int kRegisters = Program::registers(4);
  if (plan.group == 0) {
    using Team = LoopingTeam<ElementTile<kLoopingElements>>;
    return launch_row_kernel<Team, 2 * kRegisters, kMaxLoopingLanes>(program, plan.lanes, stream);
  }
  const auto hold = [&](auto team) {
    launch_row_kernel<decltype(team), kRegisters, kMaxDenseLanes>(program, plan.lanes, stream);
  };
  if (plan.group == kWarp) return hold(HoldingTeam<ElementTile<kDenseElements, kWarp>>{});
  hold(HoldingTeam<ElementTile<kDenseElements, kNarrowGroup>>{});
}

template <class Program>
void launch_rows(const Program& program, const Stream& stream) {
  const DType dtype = program.x.dtype;
  const int size = info(dtype).size;
  const bool packable = program.packable(kPackBytes / size);
  const RowPlan plan = plan_row(program.width, size, packable, packable || program.packable(1));
  if (plan.packs == 0) return launch_unpacked_rows(program, plan, stream);
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    if (plan.packs == 2) return launch_packed_rows<T, 2>(program, plan.lanes, stream);
    if (plan.packs == 3) return launch_packed_rows<T, 3>(program, plan.lanes, stream);
    return launch_packed_rows<T, 4>(program, plan.lanes, stream);
  });
}

}  // namespace ditfuse
