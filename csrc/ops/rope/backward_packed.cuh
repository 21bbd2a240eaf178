// The fast backward. As in the forward, a thread holds the same channels of several heads. A team
// takes a token when its heads share a statistic, and otherwise one group of its heads.
#pragma once

#include "backward/team.cuh"
#include "ops/rope/backward.h"
#include "ops/rope/thread.cuh"

namespace ditfuse {

// Half the forward's, because a thread holds the input and its gradient.
constexpr DITFUSE_SHARED int backward_heads_per_thread(int element_size) {
  return 8 / element_size;
}

// A thread's columns of the weight.
template <class T, bool kInterleaved, bool kAcrossHeads>
struct RopeTile {
  static constexpr int kHeads = backward_heads_per_thread(sizeof(T));
  static constexpr int kSize = kChannelsPerThread * (kAcrossHeads ? kHeads : 1);
  using Values = Floats<kSize>;

  RopeThread<T, kInterleaved> thread;
  int first_head;
  int live_heads;
  int head_size;

  static std::string name() { return packed_rope_name<T>(kInterleaved, kAcrossHeads); }

  // A weight is never summed over its columns.
  template <class F>
  DITFUSE_DEVICE float sum(F&&) const {
    return 0.0f;
  }

  DITFUSE_DEVICE void write(const Span& sums, const Values& values) const {
    DITFUSE_UNROLL
    for (int h = 0; h < kSize / kChannelsPerThread; ++h) {
      if (h >= live_heads) break;
      thread.write_floats(sums.from((first_head + h) * head_size).data,
                          values.values + h * kChannelsPerThread);
    }
  }
};

template <class TileType>
struct RopeTeam : PairReducer<true> {
  using Tile = TileType;
  Tile tile;

  DITFUSE_DEVICE Pair<float> sum(Pair<float> pair) {
    return Tile::kSize == kChannelsPerThread ? sum_in_warp(pair) : PairReducer::sum(pair);
  }

  template <class F>
  DITFUSE_DEVICE void each_tile(int64_t, F&& f) const {
    f(tile);
  }
};

template <class T, bool kInterleaved, bool kAcrossHeads>
struct PackedRopeBackward : RopeBackward {
  using Tile = RopeTile<T, kInterleaved, kAcrossHeads>;
  using Thread = RopeThread<T, kInterleaved>;
  using Channels = typename Thread::Channels;
  static constexpr int kHeads = Tile::kHeads;
  static constexpr int kFrozenRegisters = kInterleaved ? 96 : 128;

  RopeTables tables;
  uint32_t groups;
  int group_heads;  // across heads; at most kHeads
  Divisor by_groups;
  Divisor by_lanes;  // of one head

  template <class Team>
  DITFUSE_DEVICE Team team(int64_t) const {
    const int group = kAcrossHeads ? by_lanes.divide(threadIdx.x) : 0;
    const int lane = threadIdx.x - group * (head_size / kChannelsPerThread);
    const int first_head = group * group_heads;
    const int heads = lane * kChannelsPerThread < head_size ? side.heads - first_head : 0;
    return {{}, {Thread(*this, lane), first_head, min(heads, group_heads), head_size}};
  }

  // A group of heads is too short for a request.
  template <class F>
  DITFUSE_SHARED void each_input(F&&) const {}

  template <class Team>
  DITFUSE_DEVICE void request_token(const Team& team, uint32_t row) const {
    const Place place = locate(team.tile, row);
    for (const HeadOperand* operand : {&grad, &side.x}) {
      const char* from = team.tile.thread.within(operand->at(place.token, place.first_head));
      DITFUSE_UNROLL
      for (int h = 0; h < kHeads; ++h, from += operand->head_step) {
        if (h < place.live_heads) team.tile.thread.request(from);
      }
    }
    if (team.tile.thread.rotates() && place.live_heads > 0) {
      team.tile.thread.request_tables(cos.at(place.token, place.first_head), tables);
    }
  }

  template <class Team, class Sink, class WithNext>
  DITFUSE_DEVICE void differentiate(Team& team, const Sink& sink, uint32_t row, int,
                                    const WithNext& with_next) const {
    const Thread& thread = team.tile.thread;
    const Place place = locate(team.tile, row);
    typename Thread::Head incoming[kHeads], inputs[kHeads];
    load_heads(thread, grad, place, incoming);
    load_heads(thread, side.x, place, inputs);

    Channels cos = {}, sin = {}, weight = {{1, 1, 1, 1, 1, 1, 1, 1}};
    const auto read_tables = [&](int h) {
      if (!thread.rotates() || h >= place.live_heads) return;
      thread.read_tables(this->cos.at(place.token, place.first_head + h), tables, cos, sin);
    };
    const auto read_weight = [&](int h) {
      if (!side.weight.present() || h >= place.live_heads) return;
      thread.read_channels(side.weight.of_head(place.first_head + h), weight);
    };
    // Before any head is used, so that everything arrives in one trip to memory.
    read_tables(0);
    if (!kAcrossHeads) read_weight(0);

    const auto unrotated = [&](int h) {
      if (h > 0 && this->cos.head_step != 0) read_tables(h);
      Channels g;
      Thread::each([&](int i) { g[i] = incoming[h][i]; });
      Channels transposed = sin;
      Thread::transpose(transposed);
      if (thread.rotates()) Thread::rotate_pairs(g, cos, transposed);
      return g;
    };
    const auto weighted = [&](int h, Channels g) {
      if (kAcrossHeads) read_weight(h);
      Thread::each([&](int i) { g[i] *= weight[i]; });
      return g;
    };
    const auto measure = [&](auto&& sweep) {
      return measure_slopes(team, side.population, norm == Norm::kLayer, sweep);
    };
    char* to =
        side.out.present() ? thread.within(side.out.at(place.token, place.first_head)) : nullptr;
    // Stores a head's gradient, and leaves its normalised input in n.
    const auto finish = [&](int h, const Slopes& slopes, Channels u, Channels& n) {
      Thread::each([&](int i) {
        n[i] = slopes.statistics.normalize(inputs[h][i]);
        u[i] = slopes.input_gradient(n[i], u[i]);
      });
      if (to && h < place.live_heads) thread.store(to + h * side.out.head_step, u);
    };

    typename Tile::Values weight_terms = {}, bias_terms = {};
    if constexpr (kAcrossHeads) {
      Channels g[kHeads] = {};
      each_head([&](int h) { g[h] = unrotated(h); });
      const Slopes slopes = measure([&](auto&& f) {
        each_head([&](int h) {
          f(HeadTile{h < place.live_heads}, inputs[h], weighted(h, g[h]));
          inputs[h].forget_widened();
        });
      });
      // Not for teams within a warp, which are many and hide each other's waits.
      with_next([&](uint32_t next) { request_token(team, next); });
      DITFUSE_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        Thread::each([&](int i) { bias_terms[h * kChannelsPerThread + i] = g[h][i]; });
      }
      sink.template emit<kBiasTerm>(team.tile, row, bias_terms);
      each_head([&](int h) {
        Channels n;
        finish(h, slopes, weighted(h, g[h]), n);
        Thread::each([&](int i) { weight_terms[h * kChannelsPerThread + i] = g[h][i] * n[i]; });
      });
    } else {
      DITFUSE_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        if (place.first_head + h >= side.heads) break;
        const Channels g = unrotated(h), u = weighted(h, g);
        const Slopes slopes =
            measure([&](auto&& f) { f(HeadTile{h < place.live_heads}, inputs[h], u); });
        Channels n;
        finish(h, slopes, u, n);
        Thread::each([&](int i) {
          weight_terms[i] = fmaf(g[i], n[i], weight_terms[i]);
          bias_terms[i] += g[i];
        });
      }
      sink.template emit<kBiasTerm>(team.tile, row, bias_terms);
    }
    sink.template emit<kWeightTerm>(team.tile, row, weight_terms);
  }

 private:
  struct Place {
    uint32_t token;
    int first_head;
    int live_heads;  // may be negative
  };

  // Skips the last slot where no thread has a head in it.
  template <class F>
  DITFUSE_DEVICE void each_head(F&& f) const {
    DITFUSE_UNROLL
    for (int h = 0; h < kHeads - 1; ++h) f(h);
    if (group_heads == kHeads) f(kHeads - 1);
  }

  DITFUSE_DEVICE Place locate(const Tile& tile, uint32_t row) const {
    if constexpr (kAcrossHeads) {
      return {row, tile.first_head, tile.live_heads};
    } else {
      const uint32_t token = by_groups.divide(row);
      const int first_head = (row - token * groups) * kHeads;
      return {token, first_head, min(side.heads - first_head, tile.live_heads)};
    }
  }

  static DITFUSE_DEVICE void load_heads(const Thread& thread, const HeadOperand& operand,
                                        const Place& place, typename Thread::Head* heads) {
    // The two halves of a head share a sector when they are not multiples of 32 bytes.
    constexpr Caching kCaching = kInterleaved ? Caching::kBrief : Caching::kUsual;
    const char* from = thread.within(operand.at(place.token, place.first_head));
    DITFUSE_UNROLL
    for (int h = 0; h < kHeads; ++h, from += operand.head_step) {
      if (h < place.live_heads) thread.template load<kCaching>(from, heads[h]);
    }
  }
};

}  // namespace ditfuse
