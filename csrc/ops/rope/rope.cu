#include "ops/rope/rope.h"

#include "ops/rope/rope_packed.cuh"

namespace ditfuse {
namespace {

// Small blocks free their registers sooner, which keeps more loads in flight.
constexpr int kPerHeadBlock = 64;

using GeneralTeam = LoopingTeam<ElementTile<2>>;

__global__ void __launch_bounds__(kSharedBlock)
    general_rope_kernel(const __grid_constant__ Rope rope, RopeBlocks blocks) {
  const RopeSide& side = rope.sides[blocks.side()];
  const uint32_t row = blocks.block() * blockDim.y + threadIdx.y;
  const bool live = row < side.rows();
  GeneralTeam team;
  wait_for_previous_kernel();
  rope.run_row(team, side, live ? row : 0, live);
}

void launch_general(const Rope& rope, const Stream& stream) {
  const int64_t needed = ceil_div(rope.head_size, 2 * GeneralTeam::Tile::kSize);
  const int lanes = static_cast<int>(std::min<int64_t>(round_lanes(needed), kSharedBlock));
  const int rows = rows_per_block(lanes);
  const int64_t q_blocks = ceil_div(rope.sides[0].rows(), rows);
  const int64_t k_blocks = ceil_div(rope.sides[1].rows(), rows);
  launch(cuda_variant<Rope, GeneralTeam::Tile>, general_rope_kernel, q_blocks + k_blocks,
         dim3(lanes, rows), stream, rope, RopeBlocks::of(q_blocks, k_blocks));
}

// An empty side takes no part in choosing the kernel.
const RopeSide& leading_side(const Rope& rope) { return rope.sides[rope.sides[0].rows() == 0]; }

// A token's heads are dealt evenly to as few teams as can hold them.
int64_t group_count(const RopeSide& side) {
  return ceil_div(std::max(side.heads, 1), heads_per_thread(info(side.x.tokens.dtype).size));
}

bool fits_packed_kernel(const Rope& rope) {
  const RopeSide& lead = leading_side(rope);
  const int64_t lanes = rope.head_size / kChannelsPerThread;
  return std::all_of(rope.sides, rope.sides + 2, [&](const RopeSide& side) {
    if (side.rows() == 0) return true;
    const bool reducible =
        side.across_heads ? lanes * group_count(side) <= kMaxRopeThreads : lanes <= kWarp;
    return reducible && side.across_heads == lead.across_heads &&
           suits_rope_threads(rope, side, {&lead.x.tokens, &side.x.tokens, &side.out.tokens});
  });
}

template <class T, bool kInterleaved, bool kAcrossHeads>
struct PackedRope {
  static std::string name() { return packed_rope_name<T>(kInterleaved, kAcrossHeads); }

  static void run(const Rope& rope, const Stream& stream) {
    RopeGrid grid{};
    grid.tables = RopeTables::of(rope);
    grid.lanes = rope.head_size / kChannelsPerThread;
    // Only a head's own statistic needs its lanes to be a power of two, for the shuffles.
    if (!kAcrossHeads && rope.norm != Rope::Norm::kNone) grid.lanes = round_lanes(grid.lanes);
    grid.by_lanes = Divisor::of(grid.lanes);
    for (const int i : {0, 1}) {
      grid.groups[i] = group_count(rope.sides[i]);
      grid.group_heads[i] = ceil_div(rope.sides[i].heads, grid.groups[i]);
      grid.by_groups[i] = Divisor::of(grid.groups[i]);
    }
    grid.teams_per_block =
        kAcrossHeads ? std::max(grid.groups[0], grid.groups[1]) : kPerHeadBlock / grid.lanes;
    const auto blocks = [&](int i) {
      const int64_t tokens = rope.sides[i].tokens;
      return kAcrossHeads ? tokens : ceil_div(tokens * grid.groups[i], grid.teams_per_block);
    };
    grid.blocks = RopeBlocks::of(blocks(0), blocks(1));
    const auto threads = ceil_div(grid.teams_per_block * grid.lanes, kWarp) * kWarp;
    launch(cuda_variant<Rope, PackedRope>, packed_rope_kernel<T, kInterleaved, kAcrossHeads>,
           blocks(0) + blocks(1), dim3(threads), stream, rope, grid);
  }
};

}  // namespace

void run_cuda(const Rope& rope, const Stream& stream) {
  if (!fits_packed_kernel(rope)) return launch_general(rope, stream);
  with_rope_thread(rope, leading_side(rope), [&](auto type, auto interleaved, auto across_heads) {
    PackedRope<decltype(type), interleaved, across_heads>::run(rope, stream);
  });
}

}  // namespace ditfuse
