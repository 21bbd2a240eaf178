// The backward engine on CUDA.
#pragma once

#include "backward/plan.h"
#include "backward/team.cuh"
#include "backward/totals.h"
#include "common/launch.cuh"

namespace ditfuse {

template <class Program, class Team, class Store, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads, 1)
    walk_kernel(const __grid_constant__ Program program, const __grid_constant__ Pass pass,
                uint32_t teams) {
  const uint32_t number = blockIdx.x * blockDim.y + threadIdx.y;
  auto team = program.template team<Team>();
  wait_for_previous_kernel();
  if (number < teams) walk_items<Store>(program, pass, team, number, teams);
}

// False, with nothing launched, when the sums do not fit in shared memory.
template <class Team, class Store, int kMaxThreads, class Program>
bool launch_walk(const Program& program, Pass pass, const Totals& totals, int lanes,
                 const Stream& stream) {
  const auto kernel = walk_kernel<Program, Team, Store, kMaxThreads>;
  const int per_block = rows_per_block(lanes);
  Block block{dim3(lanes, per_block)};
  block.shared_bytes = pass.sum_count * lanes * per_block * Store::kSharedBytesPerThread;
  const int64_t resident = resident_blocks(kernel, block);
  if (resident == 0) return false;
  pass.cut_for(resident * per_block);
  const int64_t teams = teams_for<Store>(pass);
  launch(cuda_variant<Program, typename Team::Tile>, kernel, ceil_div(teams, per_block), block,
         stream, program, pass, static_cast<uint32_t>(teams));
  add_up_cuda(totals, pass.walk.items(), stream);
  return true;
}

template <class Team, class Program>
bool launch_held_walk(const Program& program, const Pass& pass, const Totals& totals, int lanes,
                      const Stream& stream) {
  using Store = SharedStore<Team::Tile::kSize>;
  return launch_walk<Team, Store, kMaxWalkLanes>(program, pass, totals, lanes, stream);
}

// `elements` is how many of a row the lanes should cover at once.
template <int kCount, class Program>
void launch_looping_walk(const Program& program, const Pass& pass, const Totals& totals,
                         int64_t elements, const Stream& stream) {
  using Team = LoopingTeam<ElementTile<kCount>, PairReducer>;
  const int64_t lanes =
      std::min<int64_t>(round_lanes(ceil_div(elements, kCount)), kMaxLoopingLanes);
  launch_walk<Team, ScratchStore, kMaxLoopingLanes>(program, pass, totals, lanes, stream);
}

// For a program that works on any tile, and has packable(count).
template <class Program>
void launch_backward(const Program& program, const Pass& pass, const Totals& totals, DType dtype,
                     const Stream& stream) {
  const int size = info(dtype).size;
  const bool packable = program.packable(kPackBytes / size) && pass.writes_only(dtype);
  const RowPlan plan = plan_walk(pass.width, size, packable);
  bool launched = false;
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kCount = kPackBytes / sizeof(T);
    const auto hold = [&](auto team) {
      launched = launch_held_walk<decltype(team)>(program, pass, totals, plan.lanes, stream);
    };
    if (plan.packs == 2) hold(HoldingTeam<PackedTile<T, kCount, 2>, PairReducer>{});
    if (plan.packs == 3) hold(HoldingTeam<PackedTile<T, kCount, 3>, PairReducer>{});
  });
  if (!launched) launch_looping_walk<kLoopingElements>(program, pass, totals, pass.width, stream);
}

}  // namespace ditfuse
