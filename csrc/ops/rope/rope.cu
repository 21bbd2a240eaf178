#include "ops/rope/rope.h"

#include "ops/rope/rope_packed.cuh"

namespace ditfuse {
namespace {

// Small blocks free their registers sooner, which keeps more loads in flight.
constexpr int kPerHeadBlock = 64;

using GeneralTeam = LoopingTeam<StridedTile<2>>;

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

// Without a rotation either arrangement works, and this one has the wider loads.
bool holds_neighbours(const Rope& rope) { return rope.interleaved || rope.rotary_size == 0; }

bool is_complex_part(const HeadOperand& table) {
  return table.tokens.dtype == DType::kFloat32 && table.tokens.column_step == 2 * sizeof(float);
}

TableForm table_form(const Rope& rope) {
  if (!rope.table_per_pair) return TableForm::kPerChannel;
  const bool complex = is_complex_part(rope.cos) && is_complex_part(rope.sin);
  return complex ? TableForm::kComplex : TableForm::kPerPair;
}

bool same_strides(const HeadOperand& a, const HeadOperand& b) {
  const Operand &x = a.tokens, &y = b.tokens;
  for (int j = 0; j < Operand::kMaxJumps; ++j) {
    if (x.jumps[j].bytes != y.jumps[j].bytes) return false;
  }
  return x.dtype == y.dtype && x.row_step == y.row_step && a.head_step == b.head_step;
}

// A token's heads are dealt evenly to as few teams as can hold them.
int64_t group_count(const RopeSide& side) {
  return ceil_div(std::max(side.heads, 1), heads_per_thread(info(side.x.tokens.dtype).size));
}

bool fits_packed_kernel(const Rope& rope) {
  const RopeSide& lead = leading_side(rope);
  const auto readable = [&](const HeadOperand& parameter) {
    const Operand& own = parameter.tokens;
    return !own.present() || (own.packs(kChannelsPerThread / 2) &&
                              (own.dtype == lead.x.tokens.dtype || own.dtype == DType::kFloat32));
  };
  const int count = holds_neighbours(rope) ? kChannelsPerThread : kChannelsPerThread / 2;
  const int64_t lanes = rope.head_size / kChannelsPerThread;
  for (const RopeSide& side : rope.sides) {
    if (side.rows() == 0) continue;
    const bool reducible =
        side.across_heads ? lanes * group_count(side) <= kMaxRopeThreads : lanes <= kWarp;
    if (!reducible || side.across_heads != lead.across_heads || !readable(side.weight) ||
        !readable(side.bias) ||
        !packable(count, rope.head_size, {&lead.x.tokens, &side.x.tokens, &side.out.tokens})) {
      return false;
    }
  }
  return rope.head_size % kChannelsPerThread == 0 && rope.rotary_size % kChannelsPerThread == 0 &&
         same_strides(rope.cos, rope.sin) &&
         (table_form(rope) == TableForm::kComplex || (readable(rope.cos) && readable(rope.sin)));
}

template <class T, bool kInterleaved, bool kAcrossHeads>
struct PackedRope {
  static std::string name() {
    return std::string(info(kDTypeOf<T>).name) + (kInterleaved ? "/neighbours" : "/halves") +
           (kAcrossHeads ? "/token" : "/head");
  }

  static void run(const Rope& rope, const Stream& stream) {
    RopeGrid grid{};
    grid.table_form = table_form(rope);
    grid.cos_to_sin = reinterpret_cast<intptr_t>(rope.sin.tokens.data) -
                      reinterpret_cast<intptr_t>(rope.cos.tokens.data);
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
  const RopeSide& lead = leading_side(rope);
  with_float_type(lead.x.tokens.dtype, [&](auto type) {
    using T = decltype(type);
    if (holds_neighbours(rope)) {
      if (lead.across_heads) return PackedRope<T, true, true>::run(rope, stream);
      return PackedRope<T, true, false>::run(rope, stream);
    }
    if (lead.across_heads) return PackedRope<T, false, true>::run(rope, stream);
    return PackedRope<T, false, false>::run(rope, stream);
  });
}

}  // namespace ditfuse
