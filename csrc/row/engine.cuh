// The row engine on CUDA.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/lead.cuh"
#include "row/engine.h"
#include "row/plan.h"
#include "row/stashing_team.cuh"

namespace ditfuse {

// Without a limit the compiler takes more registers than leave enough rows in flight.
template <class Program, class Team, int kRegisters>
__global__ void __maxnreg__(kRegisters)
    row_kernel(Overlap overlap, Lead lead, const __grid_constant__ Program program) {
  const uint32_t number = blockIdx.x * blockDim.y + threadIdx.y;
  const bool has_row = number < program.rows;
  const int width = has_row ? program.width : 0;
  const auto row = program.locate(has_row ? number : 0);
  Team team(width);
  wait_for_previous_kernel(overlap);
  lead.request(program, number, program.rows, program.width);
  normalize_row(program, team, row, width);
  finish_prefetches();
}

constexpr int limit_registers(int wanted, int most_lanes) {
  return std::min({wanted, kBlockRegisters / most_lanes / 8 * 8, 255});
}

// False, with nothing launched, when a stashed row does not fit in shared memory.
template <class Team, int kRegisters, class Program>
bool launch_row_kernel(const Program& program, int lanes, int shared_words, const Stream& stream) {
  const auto kernel = row_kernel<Program, Team, kRegisters>;
  const int rows = rows_per_block(lanes);
  Block block{dim3(lanes, rows)};
  block.shared_bytes = lanes * rows * shared_words * sizeof(uint32_t);
  if (Team::kStashesRow && resident_blocks(kernel, block) == 0) return false;
  launch(cuda_variant<Program, typename Team::Tile>, kernel, ceil_div(program.rows, rows), block,
         stream, Lead::of(program, program.rows, program.width, stream), program);
  return true;
}

template <class Program, class Tile>
inline constexpr int kPackedRegisters =
    limit_registers(Program::registers(Tile::kVectors), max_lanes(Tile::kVectors, Tile::kSize));

template <class Program>
void launch_unpacked_rows(const Program& program, const RowPlan& plan, const Stream& stream) {
  // A thread's elements take a register each, as four vectors would.
  constexpr int kWanted = Program::registers(4);
  const auto hold = [&](auto elements) {
    constexpr int kRegisters = limit_registers(kWanted, kMaxDenseLanes);
    using Wide = HoldingTeam<ElementTile<elements, kWarp>>;
    using Narrow = HoldingTeam<ElementTile<elements, kNarrowGroup>>;
    return plan.group == kWarp
               ? launch_row_kernel<Wide, kRegisters>(program, plan.lanes, 0, stream)
               : launch_row_kernel<Narrow, kRegisters>(program, plan.lanes, 0, stream);
  };
  const auto launch_dense = [&] {
    if (plan.elements == kFewerDenseElements)
      return hold(std::integral_constant<int, kFewerDenseElements>{});
    const int steps = static_cast<int>(ceil_div(program.width, plan.lanes * kDenseElements));
    if (steps == 1) return hold(std::integral_constant<int, kDenseElements>{});
    return launch_row_kernel<StashingTeam<kDenseElements>,
                             limit_registers(kWanted * 3 / 2, kMaxStashingLanes)>(
        program, plan.lanes, steps * kDenseElements, stream);
  };
  if (plan.group != 0 && launch_dense()) return;
  launch_row_kernel<LoopingTeam<ElementTile<kLoopingElements>>,
                    limit_registers(2 * kWanted, kMaxLoopingLanes)>(
      program, plan_loop(program.width).lanes, 0, stream);
}

// False, with nothing launched, unless Direct serves this call; it is void where there is none.
template <class Direct, class Tile, class Program>
bool launch_direct_rows([[maybe_unused]] const Program& program, [[maybe_unused]] int lanes,
                        [[maybe_unused]] const Stream& stream) {
  if constexpr (std::is_void_v<Direct>) {
    return false;
  } else {
    constexpr int kRegisters = kPackedRegisters<Direct, Tile>;
    // Its further registers may cost a multiprocessor rows only while kEnoughRows remain.
    const auto rows_at_once = [&](int registers) {
      return std::min(kBlockRegisters / (lanes * registers), Direct::kEnoughRows);
    };
    return Direct::serves(program) &&
           rows_at_once(kRegisters) >= rows_at_once(kPackedRegisters<Program, Tile>) &&
           launch_row_kernel<HoldingTeam<Tile>, kRegisters>(Direct(program), lanes, 0, stream);
  }
}

// Each Direct<Tile> is a leaner program for packed rows, which `serves` some of this one's calls.
template <template <class> class... Direct, class Program>
void launch_rows(const Program& program, const Stream& stream) {
  const DType dtype = program.x.dtype;
  const int size = info(dtype).size;
  const bool packable = program.packable(kPackBytes / size);
  const RowPlan plan = plan_row(program.width, size, packable, packable || program.packable(1));
  if (plan.packs == 0) return launch_unpacked_rows(program, plan, stream);
  with_packed_tile<2, 3, 4>(dtype, plan.packs, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if ((launch_direct_rows<Direct<Tile>, Tile>(program, plan.lanes, stream) || ...)) return;
    launch_row_kernel<HoldingTeam<Tile>, kPackedRegisters<Program, Tile>>(
        program, plan.lanes, Tile::kPrefetchWords, stream);
  });
}

}  // namespace ditfuse
