// The fast kernel. A thread holds four pairs of channels in each of four heads of one token, so
// that it reads the weights and tables, which outweigh the activations, once for all four.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "ops/rope/rope.h"
#include "row/team.cuh"

namespace ditfuse {

inline constexpr int kHeadsPerThread = 4;
inline constexpr int kChannelsPerThread = 8;
inline constexpr int kMaxRopeThreads = 512;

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

// The parts of a complex64 table hold one value a pair, in every other float.
enum class TableForm : uint8_t { kPerChannel, kPerPair, kComplex };

// A team is the `lanes` threads that cover the channels of one group of heads.
struct RopeGrid {
  RopeBlocks blocks;
  uint32_t lanes;
  uint32_t teams_per_block;
  uint32_t groups[2];
  Divisor by_lanes;
  Divisor by_groups[2];
  TableForm table_form;
};

template <class T, bool kInterleaved>
class RopeThread {
 public:
  using Channels = Floats<kChannelsPerThread>;
  static constexpr int kQuad = kChannelsPerThread / 2;

  // The thread's channels are two quads: neighbours when interleaved, otherwise partners.
  DITFUSE_DEVICE RopeThread(const Rope& rope, int lane)
      : first_pair_(lane * kQuad), rotates_(lane * kChannelsPerThread < rope.rotary_size) {
    const int half = rope.rotary_size / 2;
    low_ = kInterleaved ? lane * kChannelsPerThread : first_pair_ + (rotates_ ? 0 : half);
    high_ = low_ + (kInterleaved ? kQuad : rotates_ ? half : rope.head_size / 2 - half);
  }

  DITFUSE_DEVICE bool rotates() const { return rotates_; }

  // One head's channels as they lie in memory, in one vector where they are neighbours.
  struct Head {
    static constexpr int kCount = kInterleaved && sizeof(T) == 2 ? kChannelsPerThread : kQuad;
    Pack<T, kCount> packs[kChannelsPerThread / kCount];
    DITFUSE_DEVICE float operator[](int i) const { return packs[i / kCount][i % kCount]; }
  };

  DITFUSE_DEVICE void load(const char* from, Head& head) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; i += Head::kCount) {
      head.packs[i / Head::kCount].template load<Reuse::kOnce>(from + (i ? high_ : low_) * sizeof(T));
    }
  }

  DITFUSE_DEVICE void store(char* to, const Channels& values) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; i += Head::kCount) {
      Pack<T, Head::kCount>::store(to + (i ? high_ : low_) * sizeof(T), values.values + i);
    }
  }

  DITFUSE_DEVICE void read_channels(const Span& span, Channels& values) const {
    read_quads<2>(span, {low_, high_}, values.values);
  }

  DITFUSE_DEVICE void read_table(const Span& span, TableForm form, Channels& values) const {
    if (form == TableForm::kPerChannel) return read_channels(span, values);
    float pairs[kQuad];
    if (form == TableForm::kPerPair) {
      read_quads<1>(span, {first_pair_}, pairs);
    } else {
      const float* const parts = reinterpret_cast<const float*>(span.data) + 2 * first_pair_;
      DITFUSE_UNROLL
      for (int pair = 0; pair < kQuad; ++pair) pairs[pair] = parts[2 * pair];
    }
    DITFUSE_UNROLL
    for (int pair = 0; pair < kQuad; ++pair) values[first(pair)] = values[second(pair)] = pairs[pair];
  }

  DITFUSE_DEVICE void rotate_all(Channels& values, const Channels& cos, const Channels& sin) const {
    DITFUSE_UNROLL
    for (int pair = 0; pair < kQuad; ++pair) {
      const int a = first(pair), b = second(pair);
      rotate(values[a], values[b], cos[a], sin[a], cos[b], sin[b]);
    }
  }

 private:
  static constexpr DITFUSE_DEVICE int first(int pair) { return kInterleaved ? 2 * pair : pair; }
  static constexpr DITFUSE_DEVICE int second(int pair) { return first(pair) + (kInterleaved ? 1 : kQuad); }

  template <int kQuads>
  static DITFUSE_DEVICE void read_quads(const Span& span, const int (&columns)[kQuads], float* values) {
    const auto read = [&](auto type) {
      using U = decltype(type);
      Pack<U, kQuad> quads[kQuads];
      DITFUSE_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        quads[q].template load<Reuse::kOften>(span.data + columns[q] * sizeof(U));
      }
      DITFUSE_UNROLL
      for (int i = 0; i < kQuads * kQuad; ++i) values[i] = quads[i / kQuad][i % kQuad];
    };
    if (std::is_same_v<T, float> || span.dtype == DType::kFloat32) return read(float{});
    read(T{});
  }

  int first_pair_;
  bool rotates_;
  int low_, high_;
};

// What `measure` needs of a tile and of a team, for one head's channels.
struct HeadTile {
  bool live;

  template <class F>
  DITFUSE_DEVICE float sum(F&& f) const {
    float total = 0.0f;
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; ++i) total = f(i, total);
    return live ? total : 0.0f;
  }
};

struct HeadTeam {
  using Total = float;
  int lanes;

  DITFUSE_DEVICE float sum(float value) const { return sum_in_warp(value, lanes); }
};

// With kAcrossHeads a block is one token; otherwise its teams run on from token to token.
// Left to itself the compiler takes 128 registers, and too few loads are in flight.
template <class T, bool kInterleaved, bool kAcrossHeads>
__global__ void __maxnreg__(sizeof(T) == 4 ? 112 : kAcrossHeads ? 88 : 72)
    packed_rope_kernel(const __grid_constant__ Rope rope, const __grid_constant__ RopeGrid grid) {
  using Thread = RopeThread<T, kInterleaved>;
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
  const int first_head = group * kHeadsPerThread;
  const bool live = team < grid.teams_per_block && token < side.tokens &&
                    lane * kChannelsPerThread < rope.head_size;
  const int live_heads = live ? side.heads - first_head : 0;  // may lie outside [0, 4]
  const Thread thread(rope, lane);
  const char* const from = side.x.at(token, first_head).data;
  wait_for_previous_kernel();

  typename Thread::Head heads[kHeadsPerThread];
  DITFUSE_UNROLL
  for (int h = 0; h < kHeadsPerThread; ++h) {
    if (h < live_heads) thread.load(from + h * side.x.head_step, heads[h]);
  }

  typename Thread::Channels cos = {}, sin = {}, weight = {{1, 1, 1, 1, 1, 1, 1, 1}};
  const auto read_tables = [&](int head) {
    if (!thread.rotates()) return;
    thread.read_table(rope.cos.at(token, head), grid.table_form, cos);
    thread.read_table(rope.sin.at(token, head), grid.table_form, sin);
  };
  const auto read_weight = [&](int head) {
    if (!side.weight.present()) return;
    thread.read_channels(side.weight.of_head(head), weight);
  };
  if (live_heads > 0) {
    read_tables(first_head);
    read_weight(first_head);
  }

  const bool centered = rope.norm == Rope::Norm::kLayer;
  Statistics statistics{0.0f, 1.0f};
  if constexpr (kAcrossHeads) {
    Reducer block;
    statistics = measure(block, side.population, centered, [&](auto&& f) {
      DITFUSE_UNROLL
      for (int h = 0; h < kHeadsPerThread; ++h) f(HeadTile{h < live_heads}, heads[h]);
    });
  }

  char* to = side.out.at(token, first_head).data;
  DITFUSE_UNROLL
  for (int h = 0; h < kHeadsPerThread; ++h, to += side.out.head_step) {
    const bool live_head = h < live_heads;
    typename Thread::Channels values;
    const auto each = [](auto&& f) {
      DITFUSE_UNROLL
      for (int i = 0; i < kChannelsPerThread; ++i) f(i);
    };
    each([&](int i) { values[i] = heads[h][i]; });
    if (!kAcrossHeads && rope.norm != Rope::Norm::kNone) {
      HeadTeam head{static_cast<int>(grid.lanes)};
      statistics = measure(head, side.population, centered,
                           [&](auto&& f) { f(HeadTile{live_head}, values); });
    }
    if (!live_head) continue;
    if (h > 0 && (rope.cos.head_step | rope.sin.head_step) != 0) read_tables(first_head + h);
    if (h > 0 && kAcrossHeads) read_weight(first_head + h);
    each([&](int i) { values[i] = statistics.normalize(values[i]) * weight[i]; });
    if (side.bias.present()) {
      typename Thread::Channels bias;
      thread.read_channels(side.bias.of_head(first_head + h), bias);
      each([&](int i) { values[i] += bias[i]; });
    }
    if (thread.rotates()) thread.rotate_all(values, cos, sin);
    thread.store(to, values);
  }
}

}  // namespace ditfuse
