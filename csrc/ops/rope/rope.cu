#include "ops/rope/rope.h"

#include "ops/rope/rope_packed.cuh"

namespace ditfuse {
namespace {

// Small blocks free their registers sooner, which keeps more loads in flight.
constexpr int kPerHeadBlock = 64;

using GeneralTeam = LoopingTeam<ElementTile<2>>;

__global__ void __launch_bounds__(kSharedBlock)
    general_rope_kernel(Overlap overlap, const __grid_constant__ Rope rope, RopeBlocks blocks) {
  const RopeSide& side = rope.sides[blocks.side()];
  const uint32_t row = blocks.block() * blockDim.y + threadIdx.y;
  const bool live = row < side.rows();
  GeneralTeam team(rope.head_size);
  wait_for_previous_kernel(overlap);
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

// Only a head's own statistic needs its lanes to be a power of two, for the shuffles.
int64_t head_lanes(const Rope& rope) {
  const int64_t lanes = rope.head_size / kChannelsPerThread;
  const bool shuffles = !leading_side(rope).across_heads && rope.norm != Rope::Norm::kNone;
  return shuffles ? round_lanes(lanes) : lanes;
}

// A token's heads are dealt evenly to teams. More heads a thread share its barrier and make up for
// idle lanes; fewer finish sooner, above all where each head must wait for tables of its own.
int64_t group_count(const Rope& rope, const RopeSide& side) {
  const int64_t lanes = std::max<int64_t>(head_lanes(rope), 1), heads = std::max(side.heads, 1);
  const bool has_overhead = side.across_heads || lanes * kChannelsPerThread > rope.head_size;
  const int most = heads_per_thread(info(side.x.tokens.dtype).size);
  const int best = rope.cos.head_step != 0 ? 2 : has_overhead ? most : 4;
  const int64_t room = side.across_heads ? kMaxRopeThreads / lanes : heads;
  return std::max(std::min(ceil_div(heads, best), room), ceil_div(heads, most));
}

bool fits_packed_kernel(const Rope& rope) {
  const RopeSide& lead = leading_side(rope);
  const int64_t lanes = head_lanes(rope);
  return std::all_of(rope.sides, rope.sides + 2, [&](const RopeSide& side) {
    if (side.rows() == 0) return true;
    const bool reducible =
        side.across_heads ? lanes * group_count(rope, side) <= kMaxRopeThreads : lanes <= kWarp;
    return reducible && side.across_heads == lead.across_heads &&
           suits_rope_threads(rope, side, {&lead.x.tokens, &side.x.tokens, &side.out.tokens});
  });
}

// A team's heads are requested as one run, and so are their tables.
uint32_t plan_token_lead(const Rope& rope, const Stream& stream) {
  const int64_t table_step = rope.cos.head_step;
  if (table_step != 0 && table_step != rope.table_width() * rope.cos.tokens.column_step) {
    return kMaxRows;
  }
  int64_t token_bytes = 2 * table_step * rope.sides[0].heads;
  for (const RopeSide& side : rope.sides) {
    if (side.rows() == 0) continue;
    if (side.x.head_step != rope.head_size * side.x.tokens.column_step) return kMaxRows;
    token_bytes += side.heads * side.x.head_step;
  }
  return plan_lead(leading_side(rope).tokens, token_bytes, stream);
}

template <class T, bool kInterleaved, bool kAcrossHeads>
struct PackedRope {
  static std::string name() { return packed_rope_name<T>(kInterleaved, kAcrossHeads); }

  static void run(const Rope& rope, const Stream& stream) {
    RopeGrid grid{};
    grid.tables = RopeTables::of(rope);
    grid.lead = plan_token_lead(rope, stream);
    grid.lanes = head_lanes(rope);
    grid.by_lanes = Divisor::of(grid.lanes);
    for (const int i : {0, 1}) {
      grid.groups[i] = group_count(rope, rope.sides[i]);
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
