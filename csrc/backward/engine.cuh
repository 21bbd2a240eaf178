// The backward engine on CUDA.
#pragma once

#include "backward/plan.h"
#include "backward/team.cuh"
#include "backward/totals.h"
#include "common/launch.cuh"
#include "common/lead.cuh"

namespace ditfuse {

template <class Program, class Team, class Store, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads, 1)
    walk_kernel(Overlap overlap, const __grid_constant__ Program program,
                const __grid_constant__ Pass pass, uint32_t teams) {
  const uint32_t number = blockIdx.x * blockDim.y + threadIdx.y;
  auto team = program.template team<Team>(pass.width);
  wait_for_previous_kernel(overlap);
  if (number < teams) walk_items<Store>(program, pass, team, number, teams);
}

// With nothing to sum a team takes one row, as in the forward, and needs fewer registers.
template <class Program, class Team, int kRegisters>
__global__ void __maxnreg__(kRegisters)
    frozen_kernel(Overlap overlap, Lead lead, uint32_t rows, int width,
                  const __grid_constant__ Program program) {
  const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  auto team = program.template team<Team>(width);
  wait_for_previous_kernel(overlap);
  if (row >= rows) return;
  lead.request(program, row, rows, width);
  program.differentiate(team, NoSink{}, row, program.pick(row), [](auto&&) {});
}

template <class Program>
struct Frozen {
  static std::string name() { return Program::name() + "/frozen"; }
};

template <class Team, int kRegisters, class Program>
void launch_frozen(const Program& program, const Pass& pass, int lanes, const Stream& stream) {
  const uint32_t rows = pass.walk.length;
  const int per_block = rows_per_block(lanes);
  launch(cuda_variant<Frozen<Program>, typename Team::Tile>,
         frozen_kernel<Program, Team, kRegisters>, ceil_div(rows, per_block),
         dim3(lanes, per_block), stream, Lead::of(program, rows, pass.width, stream), rows,
         static_cast<int>(pass.width), program);
}

// False, with nothing launched, when the sums do not fit in shared memory.
template <class Team, class Store, int kMaxThreads, class Program>
bool launch_walk(const Program& program, Pass pass, const Totals& totals, int lanes, int per_block,
                 const Stream& stream) {
  const auto kernel = walk_kernel<Program, Team, Store, kMaxThreads>;
  Block block{dim3(lanes, per_block)};
  block.shared_bytes = pass.sum_count * lanes * per_block * Store::kSharedBytesPerThread;
  const int64_t resident = resident_blocks(kernel, block);
  if (resident == 0) return false;
  pass.cut_for(resident * per_block, std::is_same_v<Store, ScratchStore> ? 1 : per_block);
  const int64_t teams = teams_for<Store>(pass);
  launch(cuda_variant<Program, typename Team::Tile>, kernel, ceil_div(teams, per_block), block,
         stream, program, pass, static_cast<uint32_t>(teams));
  add_up_cuda(totals, pass.walk.items() / (pass.merges ? per_block : 1), stream);
  return true;
}

template <class Team, class Program>
bool launch_held_walk(const Program& program, const Pass& pass, const Totals& totals, int lanes,
                      const Stream& stream) {
  using Store = SharedStore<Team::Tile::kSize>;
  const auto with = [&](int per_block) {
    return launch_walk<Team, Store, kMaxWalkLanes>(program, pass, totals, lanes, per_block, stream);
  };
  return with(teams_per_block(lanes)) || with(rows_per_block(lanes));
}

// `elements` is how many of a row the lanes should cover at once.
template <int kCount, class Program>
void launch_looping_walk(const Program& program, const Pass& pass, const Totals& totals,
                         int64_t elements, const Stream& stream) {
  using Team = LoopingTeam<ElementTile<kCount>, PairReducer<false>>;
  const int64_t lanes =
      std::min<int64_t>(round_lanes(ceil_div(elements, kCount)), kMaxLoopingLanes);
  launch_walk<Team, ScratchStore, kMaxLoopingLanes>(program, pass, totals, lanes,
                                                    rows_per_block(lanes), stream);
}

// For a program that works on any tile, and has packable(count). Each Direct is a leaner program
// for packed rows, which `serves` some of this one's passes; the first that does is run.
template <class... Direct, class Program>
void launch_backward(const Program& program, const Pass& pass, const Totals& totals, DType dtype,
                     const Stream& stream) {
  const int size = info(dtype).size;
  const bool packable = program.packable(kPackBytes / size) && pass.writes_only(dtype);
  const RowPlan plan = plan_walk(pass.width, size, packable);
  bool launched = false;
  with_packed_tile<2, 3>(dtype, plan.packs, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    const auto walk = [&](const auto& chosen) {
      launched = launch_held_walk<HoldingTeam<Tile, PairReducer<true>>>(chosen, pass, totals,
                                                                        plan.lanes, stream);
    };
    if (pass.is_frozen()) {
      launched = true;
      using Team = HoldingTeam<Tile, PairReducer<false>>;
      return launch_frozen<Team, Program::frozen_registers(Tile::kVectors)>(program, pass,
                                                                            plan.lanes, stream);
    }
    const bool served = ((Direct::serves(program, pass) && (walk(Direct(program)), true)) || ...);
    if (!served) walk(program);
  });
  if (!launched) launch_looping_walk<kLoopingElements>(program, pass, totals, pass.width, stream);
}

}  // namespace ditfuse
