// The forward on CUDA. A token's weights and tables are more bytes than one of its heads. In the
// packed kernel a thread therefore holds the same channels of several heads (a "head group"), and
// reads the weights and tables once for all of them. A row group is the threads that cover one head
// group.
#include "ops/rope/rope.h"

#include <algorithm>

#include "common/launch.cuh"
#include "common/registers.h"
#include "engines/row/row_group.cuh"
#include "ops/rope/thread.cuh"

namespace ditfuse {
namespace {

inline constexpr int kMaxRopeThreads = 512;

constexpr DITFUSE_HOST_DEVICE int heads_per_thread(int element_size) {
  return kVectorBytes / element_size;
}

// One launch covers q and k. Their blocks alternate until the shorter side runs out. If both need
// equally many blocks for a token, they read its tables at about the same time, and the second read
// hits L2.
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

// The order in which the blocks of a norm across heads take the tokens. Samples that share their
// tables take turns, so that only the first reads them from DRAM. With tables for each head, those
// are as large as q, k and the results together.
struct TokenOrder {
  Divisor by_samples = Divisor::of(1);
  uint32_t samples = 1, sample_tokens = 0;

  static TokenOrder of(const Operand& table, int64_t tokens) {
    if (table.outer_count != 1) return {};
    const int64_t period = table.outer_strides[0].period.value();
    if (tokens < period || table.outer_strides[0].bytes != -period * table.row_stride) return {};
    const auto samples = static_cast<uint32_t>(tokens / period);
    return {Divisor::of(samples), samples, static_cast<uint32_t>(period)};
  }

  DITFUSE_DEVICE uint32_t sample(uint32_t turn) const {
    return turn - by_samples.divide(turn) * samples;
  }
  DITFUSE_DEVICE uint32_t token(uint32_t turn) const {
    return sample(turn) * sample_tokens + by_samples.divide(turn);
  }
};

// The packed kernel's thread layout. The arrays are for q and k.
struct RopeGrid {
  RopeBlocks blocks;
  uint32_t threads_per_head;
  uint32_t row_groups_per_block;
  uint32_t head_groups[2];
  int heads_per_group[2];
  Divisor by_threads_per_head;
  Divisor by_head_groups[2];
  RopeTables tables;
  TokenOrder order;
  uint32_t prefetch_distance;  // in tokens
};

// Reduces over one head's threads, which lie within a warp. They are a power of two, unless
// kUnpadded, when they are fewer than half a warp.
template <bool kUnpadded>
struct HeadReducer {
  using Total = float;
  int threads_per_head;
  int rank;

  DITFUSE_DEVICE float reduce([[maybe_unused]] Sum op, float value) const {
    if constexpr (kUnpadded) {
      DITFUSE_UNROLL
      for (int distance = kWarpSize / 4; distance > 0; distance /= 2) {
        const float other = __shfl_down_sync(0xffffffffu, value, distance);
        if (rank + distance < threads_per_head) value += other;
      }
      return __shfl_sync(0xffffffffu, value, threadIdx.x % kWarpSize - rank);
    } else {
      return warp_reduce(op, value, threads_per_head);
    }
  }
};

// Prefetches `count` heads of a token and, if asked, their tables. If all heads share one table,
// only the first group prefetches it.
DITFUSE_DEVICE void prefetch_heads_l2(const Rope& rope, const RopeSide& side, uint32_t token,
                                      int first, int count, bool with_tables) {
  prefetch_columns_l2(side.x.at(token, first), count * rope.head_size);
  const bool shared = rope.cos.head_stride == 0;
  if (!with_tables || (shared && first != 0)) return;
  const int columns = (shared ? 1 : count) * rope.table_width();
  prefetch_columns_l2(rope.cos.at(token, first), columns);
  prefetch_columns_l2(rope.sin.at(token, first), columns);
}

// With kAcrossHeads a block is one token, so that it can reduce over all the heads. Otherwise the
// head groups of all tokens are numbered consecutively, and a block takes a fixed number of them.
// With kUnpadded, each warp holds as many whole row groups as fit, and its other lanes are idle.
// Without the register cap the compiler takes 128, which leaves too few loads in flight.
template <class T, bool kInterleaved, bool kAcrossHeads, bool kUnpadded>
__global__ void __maxnreg__((sizeof(T) == 4 || (kAcrossHeads && !kInterleaved) ? 112 : 96) +
                            (kUnpadded ? kSpareRegisters : 0))
    packed_rope_kernel(Overlap overlap, const __grid_constant__ Rope rope,
                       const __grid_constant__ RopeGrid grid) {
  using Thread = RopeThread<T, kInterleaved>;
  constexpr int kHeads = heads_per_thread(sizeof(T));
  const int which = grid.blocks.side();
  const RopeSide& side = rope.sides[which];
  const uint32_t position = kUnpadded ? threadIdx.x % kWarpSize : threadIdx.x;
  uint32_t group = grid.by_threads_per_head.divide(position);
  const int rank = position - group * grid.threads_per_head;
  if constexpr (kUnpadded) {
    const uint32_t per_warp = grid.by_threads_per_head.divide(kWarpSize);
    group =
        group < per_warp ? group + threadIdx.x / kWarpSize * per_warp : grid.row_groups_per_block;
  }
  uint32_t token = grid.order.token(grid.blocks.block());
  uint32_t head_group = group;
  if constexpr (!kAcrossHeads) {
    const uint32_t index = grid.blocks.block() * grid.row_groups_per_block + group;
    token = grid.by_head_groups[which].divide(index);
    head_group = index - token * grid.head_groups[which];
  }
  const int heads_per_group = grid.heads_per_group[which];
  const int first_head = head_group * heads_per_group;
  const bool live = group < grid.row_groups_per_block && token < side.tokens &&
                    rank * kChannelsPerThread < rope.head_size;
  const int live_heads =
      live ? min(side.heads - first_head, heads_per_group) : 0;  // may be negative
  const Thread thread(rope, rank);
  const char* from = thread.within(side.x.at(token, first_head));
  wait_for_previous_kernel(overlap);

  typename Thread::Head heads[kHeads];
  DITFUSE_UNROLL
  for (int h = 0; h < kHeads; ++h, from += side.x.head_stride) {
    if (h < live_heads) thread.load(from, heads[h]);
  }

  const uint32_t later = (kAcrossHeads ? grid.blocks.block() : token) + grid.prefetch_distance;
  if (rank == 0 && live_heads > 0 && later < side.tokens) {
    const bool reads_first = which == 0 && (!kAcrossHeads || grid.order.sample(later) == 0);
    prefetch_heads_l2(rope, side, kAcrossHeads ? grid.order.token(later) : later, first_head,
                      live_heads, reads_first);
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

  // Instantiated twice, so that the code for RMS norm, and for no norm, has no mean and no bias.
  const auto finish = [&](auto centered) {
    NormStats stats{0.0f, 1.0f};
    if constexpr (kAcrossHeads) {
      RowReducer block;
      stats = compute_norm_stats(block, side.constants, centered, [&](auto&& f) {
        DITFUSE_UNROLL
        for (int h = 0; h < kHeads; ++h) {
          f(HeadTile{h < live_heads}, heads[h]);
          heads[h].keep_packed();
        }
      });
    }
    char* to = thread.within(side.out.at(token, first_head));
    DITFUSE_UNROLL
    for (int h = 0; h < kHeads; ++h, to += side.out.head_stride) {
      if (h >= heads_per_group) break;
      typename Thread::Channels values;
      Thread::each([&](int i) { values[i] = heads[h][i]; });
      if (!kAcrossHeads && rope.norm != Rope::Norm::kNone) {
        HeadReducer<kUnpadded> head{static_cast<int>(grid.threads_per_head), rank};
        stats = compute_norm_stats(head, side.constants, centered,
                                   [&](auto&& f) { f(HeadTile{h < live_heads}, values); });
      }
      if (h >= live_heads) continue;
      const bool has_new_tables = h == 0 || rope.cos.head_stride != 0;
      if (h > 0 && has_new_tables) read_tables(first_head + h);
      // Only a call without a norm is ever transposed, so the other instantiations leave this out.
      if (!kAcrossHeads && !centered && rope.transposed && has_new_tables) Thread::transpose(sin);
      if (kAcrossHeads) read_weight(first_head + h);
      if (!centered) stats.mean = 0.0f;
      Thread::each([&](int i) { values[i] = stats.normalize(values[i]) * weight[i]; });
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

// Small blocks free their registers sooner, which keeps more loads in flight.
constexpr int kPerHeadBlockThreads = 64;

using GeneralGroup = LoopingRowGroup<ElementTile<2>>;

__global__ void __launch_bounds__(kBlockThreads)
    general_rope_kernel(Overlap overlap, const __grid_constant__ Rope rope, RopeBlocks blocks) {
  const RopeSide& side = rope.sides[blocks.side()];
  const uint32_t row = blocks.block() * blockDim.y + threadIdx.y;
  const bool live = row < side.rows();
  GeneralGroup group(rope.head_size);
  wait_for_previous_kernel(overlap);
  rope.run_row(group, side, live ? row : 0, live);
}

void launch_general(const Rope& rope, const Stream& stream) {
  const int64_t needed = ceil_div(rope.head_size, 2 * GeneralGroup::Tile::kSize);
  const int threads = static_cast<int>(std::min<int64_t>(round_threads(needed), kBlockThreads));
  const int rows = rows_per_block(threads);
  const int64_t q_blocks = ceil_div(rope.sides[0].rows(), rows);
  const int64_t k_blocks = ceil_div(rope.sides[1].rows(), rows);
  launch(cuda_variant<Rope, GeneralGroup::Tile>, general_rope_kernel, q_blocks + k_blocks,
         dim3(threads, rows), stream, rope, RopeBlocks::of(q_blocks, k_blocks));
}

// The side that selects the kernel: q, unless that is empty.
const RopeSide& anchor_side(const Rope& rope) { return rope.sides[rope.sides[0].rows() == 0]; }

bool normalizes_each_head(const Rope& rope) {
  return !anchor_side(rope).across_heads && rope.norm != Rope::Norm::kNone;
}

// A norm for each head reduces with shuffles, which are cheapest over a power of two of threads. A
// head is padded to that, unless a warp would then hold fewer heads, as at sizes 72 and 80.
bool is_unpadded(const Rope& rope) {
  const int64_t needed = std::max(rope.head_size / kChannelsPerThread, 1);
  return normalizes_each_head(rope) && kWarpSize / needed > kWarpSize / round_threads(needed);
}

int64_t count_head_threads(const Rope& rope) {
  const int64_t needed = rope.head_size / kChannelsPerThread;
  return normalizes_each_head(rope) && !is_unpadded(rope) ? round_threads(needed) : needed;
}

// How many groups a token's heads are split into. Larger groups spread a fixed overhead,
// a block-wide barrier or idle threads, over more heads. Smaller ones finish sooner, which matters
// most when each head has tables of its own to wait for. The groups fix the order of a sum
// across heads, so they must not depend on the batch.
int64_t count_head_groups(const Rope& rope, const RopeSide& side) {
  const int64_t threads_per_head = std::max<int64_t>(count_head_threads(rope), 1),
                heads = std::max(side.heads, 1);
  const bool has_overhead = side.across_heads || is_unpadded(rope) ||
                            threads_per_head * kChannelsPerThread > rope.head_size;
  const int most = heads_per_thread(info(side.x.tokens.dtype).size);
  const int best = rope.cos.head_stride != 0 ? (side.across_heads ? 4 : 2)
                   : has_overhead            ? most
                                             : 6;
  const int64_t room = side.across_heads ? kMaxRopeThreads / threads_per_head : heads;
  return std::max(std::min(ceil_div(heads, best), room), ceil_div(heads, most));
}

bool fits_packed_kernel(const Rope& rope) {
  const RopeSide& anchor = anchor_side(rope);
  const int64_t threads_per_head = count_head_threads(rope);
  return std::all_of(rope.sides, rope.sides + 2, [&](const RopeSide& side) {
    if (side.rows() == 0) return true;
    const bool reducible = side.across_heads
                               ? threads_per_head * count_head_groups(rope, side) <= kMaxRopeThreads
                               : threads_per_head <= kWarpSize;
    return reducible && side.across_heads == anchor.across_heads &&
           suits_rope_threads(rope, side, {&anchor.x.tokens, &side.x.tokens, &side.out.tokens});
  });
}

// The prefetch distance in tokens. A head group is prefetched as one range of bytes, and so are its
// tables, so prefetching is off unless both are contiguous across heads.
uint32_t plan_token_prefetch(const Rope& rope, const Stream& stream) {
  const int64_t table_stride = rope.cos.head_stride;
  if (table_stride != 0 && table_stride != rope.table_width() * rope.cos.tokens.column_stride) {
    return kMaxRows;
  }
  int64_t token_bytes = 2 * table_stride * rope.sides[0].heads;
  for (const RopeSide& side : rope.sides) {
    if (side.rows() == 0) continue;
    if (side.x.head_stride != rope.head_size * side.x.tokens.column_stride) return kMaxRows;
    token_bytes += side.heads * side.x.head_stride;
  }
  return plan_prefetch_distance(anchor_side(rope).tokens, token_bytes, stream);
}

template <class T, bool kInterleaved, bool kAcrossHeads, bool kUnpadded = false>
struct PackedRope {
  static std::string name() {
    return packed_rope_name<T>(kInterleaved, kAcrossHeads) + (kUnpadded ? "/unpadded" : "");
  }

  static void run(const Rope& rope, const Stream& stream) {
    RopeGrid grid{};
    grid.tables = RopeTables::of(rope);
    grid.order = TokenOrder::of(rope.cos.tokens, anchor_side(rope).tokens);
    grid.prefetch_distance = plan_token_prefetch(rope, stream);
    grid.threads_per_head = count_head_threads(rope);
    grid.by_threads_per_head = Divisor::of(grid.threads_per_head);
    for (const int i : {0, 1}) {
      grid.head_groups[i] = count_head_groups(rope, rope.sides[i]);
      grid.heads_per_group[i] = ceil_div(rope.sides[i].heads, grid.head_groups[i]);
      grid.by_head_groups[i] = Divisor::of(grid.head_groups[i]);
    }
    constexpr int kSharing = kUnpadded ? kWarpSize : kPerHeadBlockThreads;
    grid.row_groups_per_block =
        kAcrossHeads ? std::max(grid.head_groups[0], grid.head_groups[1])
                     : kSharing / grid.threads_per_head * (kPerHeadBlockThreads / kSharing);
    const auto blocks = [&](int i) {
      const int64_t tokens = rope.sides[i].tokens;
      return kAcrossHeads ? tokens
                          : ceil_div(tokens * grid.head_groups[i], grid.row_groups_per_block);
    };
    grid.blocks = RopeBlocks::of(blocks(0), blocks(1));
    const auto threads =
        ceil_div(grid.row_groups_per_block * grid.threads_per_head, kWarpSize) * kWarpSize;
    launch(cuda_variant<Rope, PackedRope>,
           packed_rope_kernel<T, kInterleaved, kAcrossHeads, kUnpadded>, blocks(0) + blocks(1),
           dim3(threads), stream, rope, grid);
  }
};

}  // namespace

void run_cuda(const Rope& rope, const Stream& stream) {
  if (!fits_packed_kernel(rope)) return launch_general(rope, stream);
  with_rope_thread(rope, anchor_side(rope), [&](auto type, auto interleaved, auto across_heads) {
    if constexpr (!across_heads) {
      if (is_unpadded(rope))
        return PackedRope<decltype(type), interleaved, false, true>::run(rope, stream);
    }
    PackedRope<decltype(type), interleaved, across_heads>::run(rope, stream);
  });
}

}  // namespace ditfuse
