// The fast kernel. A thread holds four pairs of channels in each of several heads of one token,
// so that it reads the weights and tables, which outweigh one head, once for all of them.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "ops/rope/rope.h"
#include "row/team.cuh"

namespace ditfuse {

inline constexpr int kChannelsPerThread = 8;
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

// The parts of a complex64 table hold one value a pair, in every other float.
enum class TableForm : uint8_t { kPerChannel, kPerPair, kComplex };

// A team is the `lanes` threads that cover the channels of one group of heads.
struct RopeGrid {
  RopeBlocks blocks;
  uint32_t lanes;
  uint32_t teams_per_block;
  uint32_t groups[2];
  int group_heads[2];
  Divisor by_lanes;
  Divisor by_groups[2];
  TableForm table_form;
  int64_t cos_to_sin;  // bytes; the two tables have the same strides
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
    gap_ = rotates_ ? half : rope.head_size / 2 - half;
  }

  DITFUSE_DEVICE bool rotates() const { return rotates_; }

  // Where load and store find this thread's channels of a head.
  DITFUSE_DEVICE char* within(const Span& head) const { return head.data + low_ * sizeof(T); }

  template <class F>
  static DITFUSE_DEVICE void each(F&& f) {
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; ++i) f(i);
  }

  // One head's channels as they lie in memory, in one vector where they are neighbours.
  struct Head {
    static constexpr int kCount = kInterleaved && sizeof(T) == 2 ? kChannelsPerThread : kQuad;
    Pack<T, kCount> packs[kChannelsPerThread / kCount];
    DITFUSE_DEVICE float operator[](int i) const { return packs[i / kCount][i % kCount]; }

    // Makes the compiler widen the values again, and not keep them at twice the size.
    DITFUSE_DEVICE void forget_widened() {
      DITFUSE_UNROLL
      for (auto& pack : packs) {
        DITFUSE_UNROLL
        for (uint32_t& word : pack.words) asm volatile("" : "+r"(word));
      }
    }
  };

  DITFUSE_DEVICE void load(const char* from, Head& head) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; i += Head::kCount) {
      head.packs[i / Head::kCount].template load<Reuse::kOnce>(from + (i ? gap() : 0) * sizeof(T));
    }
  }

  DITFUSE_DEVICE void store(char* to, const Channels& values) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; i += Head::kCount) {
      Pack<T, Head::kCount>::store(to + (i ? gap() : 0) * sizeof(T), values.values + i);
    }
  }

  DITFUSE_DEVICE void read_channels(const Span& span, Channels& values) const {
    with_parameter_type(span.dtype, [&](auto type) {
      const Quads<decltype(type)> quads = read_quads<decltype(type)>(span.data);
      each([&](int i) { values[i] = quads[i]; });
    });
  }

  // Both tables are asked for before either is used, so that they cost one trip to memory.
  DITFUSE_DEVICE void read_tables(const Span& span, const RopeGrid& grid, Channels& cos,
                                  Channels& sin) const {
    const auto spread = [&](auto&& cosines, auto&& sines) {
      DITFUSE_UNROLL
      for (int pair = 0; pair < kQuad; ++pair) {
        cos[first(pair)] = cos[second(pair)] = cosines(pair);
        sin[first(pair)] = sin[second(pair)] = sines(pair);
      }
    };
    if (grid.table_form == TableForm::kComplex) {
      const char* const parts = span.data + first_pair_ * 8;
      return spread(
          [&](int pair) { return ditfuse::load<float>(parts + 8 * pair); },
          [&](int pair) { return ditfuse::load<float>(parts + grid.cos_to_sin + 8 * pair); });
    }
    with_parameter_type(span.dtype, [&](auto type) {
      using U = decltype(type);
      if (grid.table_form == TableForm::kPerChannel) {
        const Quads<U> cosines = read_quads<U>(span.data);
        const Quads<U> sines = read_quads<U>(span.data + grid.cos_to_sin);
        each([&](int i) { cos[i] = cosines[i], sin[i] = sines[i]; });
      } else {
        Pack<U, kQuad> cosines, sines;
        const char* const pairs = span.data + first_pair_ * sizeof(U);
        cosines.template load<Reuse::kOften>(pairs);
        sines.template load<Reuse::kOften>(pairs + grid.cos_to_sin);
        spread([&](int pair) { return cosines[pair]; }, [&](int pair) { return sines[pair]; });
      }
    });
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
  static constexpr DITFUSE_DEVICE int second(int pair) {
    return first(pair) + (kInterleaved ? 1 : kQuad);
  }

  template <class F>
  static DITFUSE_DEVICE void with_parameter_type(DType dtype, F&& f) {
    if (std::is_same_v<T, float> || dtype == DType::kFloat32) return f(float{});
    f(T{});
  }

  template <class U>
  struct Quads {
    Pack<U, kQuad> low, high;
    DITFUSE_DEVICE float operator[](int i) const { return i < kQuad ? low[i] : high[i - kQuad]; }
  };

  template <class U>
  DITFUSE_DEVICE Quads<U> read_quads(const char* head) const {
    Quads<U> quads;
    const char* const low = head + low_ * sizeof(U);
    quads.low.template load<Reuse::kOften>(low);
    quads.high.template load<Reuse::kOften>(low + gap() * sizeof(U));
    return quads;
  }

  DITFUSE_DEVICE uint32_t gap() const { return kInterleaved ? kQuad : gap_; }

  uint32_t first_pair_;
  bool rotates_;
  uint32_t low_;  // the first quad's channel
  uint32_t gap_;  // channels from there to the second
};

template <bool kValue>
struct Constant {
  constexpr DITFUSE_DEVICE operator bool() const { return kValue; }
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
__global__ void __maxnreg__(sizeof(T) == 4 || (kAcrossHeads && !kInterleaved) ? 112 : 96)
    packed_rope_kernel(const __grid_constant__ Rope rope, const __grid_constant__ RopeGrid grid) {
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
  wait_for_previous_kernel();

  typename Thread::Head heads[kHeads];
  DITFUSE_UNROLL
  for (int h = 0; h < kHeads; ++h, from += side.x.head_step) {
    if (h < live_heads) thread.load(from, heads[h]);
  }

  typename Thread::Channels cos = {}, sin = {}, weight = {{1, 1, 1, 1, 1, 1, 1, 1}};
  const Span table = rope.cos.at(token, first_head);
  const auto read_weight = [&](int head) {
    if (side.weight.present()) thread.read_channels(side.weight.of_head(head), weight);
  };
  if (live_heads > 0) {
    if (thread.rotates()) thread.read_tables(table, grid, cos, sin);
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
      if (h > 0 && rope.cos.head_step != 0 && thread.rotates()) {
        thread.read_tables(table.offset(h * rope.cos.head_step), grid, cos, sin);
      }
      if (kAcrossHeads) read_weight(first_head + h);
      if (!centered) statistics.mean = 0.0f;
      Thread::each([&](int i) { values[i] = statistics.normalize(values[i]) * weight[i]; });
      if (centered && side.bias.present()) {
        typename Thread::Channels bias;
        thread.read_channels(side.bias.of_head(first_head + h), bias);
        Thread::each([&](int i) { values[i] += bias[i]; });
      }
      if (thread.rotates()) thread.rotate_all(values, cos, sin);
      thread.store(to, values);
    }
  };
  if (rope.norm == Rope::Norm::kLayer) return finish(Constant<true>{});
  finish(Constant<false>{});
}

}  // namespace ditfuse
