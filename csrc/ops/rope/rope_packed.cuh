// The fast kernel. A thread holds four pairs of channels in each of several heads of one token,
// so that it reads the weights and tables, which outweigh one head, once for all of them.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/lead.cuh"
#include "ops/rope/thread.cuh"
#include "row/team.cuh"

namespace ditfuse {

inline constexpr int kMaxRopeThreads = 512;

constexpr DITFUSE_SHARED int heads_per_thread(int element_size) { return 16 / element_size; }

// The blocks of q and k take turns while both last, so that they meet a token's tables in L2.
struct RopeBlocks {
  uint32_t paired;  // the shorter side's count
  int longer_side;

  static RopeBlocks of(int64_t q_blocks, int64_t k_blocks) {
    return {static_cast<uint32_t>(std::min(q_blocks, k_blocks)), k_blocks > q_blocks};
  }

  DITFUSE_DEVICE int side() const { return blockIdx.x / 2 < paired ? blockIdx.x % 2 : longer_side; }
  DITFUSE_DEVICE uint32_t block() const {
    return blockIdx.x / 2 < paired ? blockIdx.x / 2 : blockIdx.x - paired;
  }
};

// A team is the `lanes` threads that cover the channels of one group of heads.
struct RopeGrid {
  RopeBlocks blocks;
  uint32_t lanes;
  uint32_t teams_per_block;
  uint32_t groups[2];
  int group_heads[2];
  Divisor by_lanes;
  Divisor by_groups[2];
  RopeTables tables;
  uint32_t lead;  // in tokens
};

struct HeadTeam {
  using Total = float;
  int lanes;

  DITFUSE_DEVICE float sum(float value) const { return sum_in_warp(value, lanes); }
};

// One of the teams that will read a table asks for it.
DITFUSE_DEVICE void request_heads(const Rope& rope, int which, uint32_t token, int first,
                                  int count) {
  request_columns(rope.sides[which].x.at(token, first), count * rope.head_size);
  const bool shared = rope.cos.head_step == 0;
  if (which != 0 || (shared && first != 0)) return;
  const int columns = (shared ? 1 : count) * rope.table_width();
  request_columns(rope.cos.at(token, first), columns);
  request_columns(rope.sin.at(token, first), columns);
}

// With kAcrossHeads a block is one token; otherwise its teams run on from token to token.
// Left to itself the compiler takes 128 registers, and too few loads are in flight.
template <class T, bool kInterleaved, bool kAcrossHeads>
__global__ void __maxnreg__(sizeof(T) == 4 || (kAcrossHeads && !kInterleaved) ? 112 : 96)
    packed_rope_kernel(Overlap overlap, const __grid_constant__ Rope rope,
                       const __grid_constant__ RopeGrid grid) {
  using Thread = RopeThread<T, kInterleaved>;
  constexpr int kHeads = heads_per_thread(sizeof(T));
  const int which = grid.blocks.side();
  const RopeSide& side = rope.sides[which];
  const uint32_t team = grid.by_lanes.divide(threadIdx.x);
  const int lane = threadIdx.x - team * grid.lanes;
  uint32_t token = grid.blocks.block();
  uint32_t group = team;
  if constexpr (!kAcrossHeads) {
    const uint32_t index = grid.blocks.block() * grid.teams_per_block + team;
    token = grid.by_groups[which].divide(index);
    group = index - token * grid.groups[which];
  }
  const int group_heads = grid.group_heads[which];
  const int first_head = group * group_heads;
  const bool live = team < grid.teams_per_block && token < side.tokens &&
                    lane * kChannelsPerThread < rope.head_size;
  const int live_heads = live ? min(side.heads - first_head, group_heads) : 0;  // may be negative
  const Thread thread(rope, lane);
  const char* from = thread.within(side.x.at(token, first_head));
  wait_for_previous_kernel(overlap);

  typename Thread::Head heads[kHeads];
  DITFUSE_UNROLL
  for (int h = 0; h < kHeads; ++h, from += side.x.head_step) {
    if (h < live_heads) thread.load(from, heads[h]);
  }

  if (lane == 0 && live_heads > 0 && token + grid.lead < side.tokens) {
    request_heads(rope, which, token + grid.lead, first_head, live_heads);
  }

  typename Thread::Channels cos = {}, sin = {}, weight = {{1, 1, 1, 1, 1, 1, 1, 1}};
  const auto read_tables = [&](int head) {
    if (thread.rotates()) thread.read_tables(rope.cos.at(token, head), grid.tables, cos, sin);
  };
  const auto read_weight = [&](int head) {
    if (side.weight.present()) thread.read_channels(side.weight.of_head(head), weight);
  };
  if (live_heads > 0) {
    read_tables(first_head);
    if (!kAcrossHeads) read_weight(0);
  }

  // RMS norm gets code of its own, which subtracts no mean.
  const auto finish = [&](auto centered) {
    Statistics statistics{0.0f, 1.0f};
    if constexpr (kAcrossHeads) {
      Reducer block;
      statistics = measure(block, side.population, centered, [&](auto&& f) {
        DITFUSE_UNROLL
        for (int h = 0; h < kHeads; ++h) {
          f(HeadTile{h < live_heads}, heads[h]);
          heads[h].forget_widened();
        }
      });
    }
    char* to = thread.within(side.out.at(token, first_head));
    DITFUSE_UNROLL
    for (int h = 0; h < kHeads; ++h, to += side.out.head_step) {
      if (h >= group_heads) break;
      typename Thread::Channels values;
      Thread::each([&](int i) { values[i] = heads[h][i]; });
      if (!kAcrossHeads && rope.norm != Rope::Norm::kNone) {
        HeadTeam head{static_cast<int>(grid.lanes)};
        statistics = measure(head, side.population, centered,
                             [&](auto&& f) { f(HeadTile{h < live_heads}, values); });
      }
      if (h >= live_heads) continue;
      const bool has_new_tables = h == 0 || rope.cos.head_step != 0;
      if (h > 0 && has_new_tables) read_tables(first_head + h);
      // A norm's backward has other kernels.
      if (!kAcrossHeads && !centered && rope.transposed && has_new_tables) Thread::transpose(sin);
      if (kAcrossHeads) read_weight(first_head + h);
      if (!centered) statistics.mean = 0.0f;
      Thread::each([&](int i) { values[i] = statistics.normalize(values[i]) * weight[i]; });
      if (centered && side.bias.present()) {
        typename Thread::Channels bias;
        thread.read_channels(side.bias.of_head(first_head + h), bias);
        Thread::each([&](int i) { values[i] += bias[i]; });
      }
      if (thread.rotates()) Thread::rotate_pairs(values, cos, sin);
      thread.store(to, values);
    }
  };
  if (rope.norm == Rope::Norm::kLayer) return finish(Constant<true>{});
  finish(Constant<false>{});
}

}  // namespace ditfuse
