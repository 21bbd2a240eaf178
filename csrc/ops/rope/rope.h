// Norm and rotary embedding of q and k. A pair of channels (a, b) becomes
//   (a cos_a - b sin_a,  b cos_b + a sin_b),
// where a table with one value a pair gives both channels the same cosine and sine. The arithmetic
// is float32, and each result is rounded once.
//
// This file holds the general programs, which take any input. The packed CUDA kernels, which models
// normally get, are in rope.cu and backward.cu.
#pragma once

#include <string>

#include "engines/backward/engine.h"
#include "engines/backward/reduce_partials.h"
#include "ops/stages.h"

namespace ditfuse {

// An operand whose rows are tokens and whose columns are the channels of one head.
struct HeadOperand {
  Operand tokens;
  int64_t head_stride = 0;

  DITFUSE_HOST_DEVICE bool present() const { return tokens.present(); }
  DITFUSE_HOST_DEVICE Span at(uint32_t token, int head) const {
    return tokens.row(token).offset(head * head_stride);
  }
  DITFUSE_HOST_DEVICE Span of_head(int head) const {
    return tokens.first_row().offset(head * head_stride);
  }
};

// One of q and k.
struct RopeSide {
  int64_t tokens = 0;
  int heads = 0;
  bool across_heads = false;  // one statistic a token, not one a head
  NormConstants constants{};
  HeadOperand x, out, weight, bias;

  DITFUSE_HOST_DEVICE int64_t rows() const { return across_heads ? tokens : tokens * heads; }
};

DITFUSE_HOST_DEVICE void rotate(float& a, float& b, float cos_a, float sin_a, float cos_b,
                                float sin_b) {
  const float first = fmaf(a, cos_a, -(b * sin_a));
  b = fmaf(b, cos_b, a * sin_b);
  a = first;
}

// Turns a pair's sines into those of the transposed rotation, which gives the gradient.
DITFUSE_HOST_DEVICE void transpose_sines(float& sin_a, float& sin_b) {
  const float first = -sin_b;
  sin_b = -sin_a;
  sin_a = first;
}

// What q and k share.
struct RopeSettings {
  enum class Norm : uint8_t { kNone, kRms, kLayer };
  // The first channels of the pairs, their second channels, and the channels past rotary_size.
  enum class Part : uint8_t { kFirsts, kSeconds, kUnrotated };

  HeadOperand cos, sin;
  int head_size;
  int rotary_size;  // 0 without tables
  Norm norm;
  bool interleaved;
  bool table_per_pair;
  bool transposed;  // rotates backwards, which is the whole backward of a call without a norm

  DITFUSE_HOST_DEVICE int table_width() const {
    return table_per_pair ? rotary_size / 2 : rotary_size;
  }

  // The channels of a head that belong to `part`. Pairs are adjacent channels when interleaved, and
  // otherwise half the rotary size apart.
  DITFUSE_HOST_DEVICE Span channels(Part part, Span head) const {
    if (part == Part::kUnrotated) return head.from(rotary_size);
    if (part == Part::kSeconds) head = head.from(interleaved ? 1 : rotary_size / 2);
    return interleaved ? head.every_other() : head;
  }

  // Calls f(i, cos_a, sin_a, cos_b, sin_b) for a tile of pairs.
  template <class Tile, class F>
  DITFUSE_HOST_DEVICE void each_pair(const Tile& tile, uint32_t token, int head, F&& f) const {
    const auto read = [&](const HeadOperand& table, Part part) {
      const Span values = table.at(token, head);
      return tile.load(table_per_pair ? values : channels(part, values));
    };
    const auto cos_a = read(cos, Part::kFirsts), cos_b = read(cos, Part::kSeconds);
    auto sin_a = read(sin, Part::kFirsts), sin_b = read(sin, Part::kSeconds);
    if (transposed) tile.each([&](int i) { transpose_sines(sin_a[i], sin_b[i]); });
    tile.each([&](int i) { f(i, cos_a[i], sin_a[i], cos_b[i], sin_b[i]); });
  }
};

// One part of a head's weight or bias, as a parameter for the stages of ops/stages.h.
struct HeadVector {
  const RopeSettings& rope;
  const HeadOperand& operand;
  int head;
  RopeSettings::Part part;

  template <class Tile, class F>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, F&& f) const {
    if (operand.present()) f(tile.load(rope.channels(part, operand.of_head(head))));
  }
};

struct Rope : RopeSettings {
  RopeSide sides[2];

  static std::string name() { return "qk_norm_rope"; }

  // A row is one head, or a whole token if the norm is across heads. `live` is false for a group
  // past the last row, which must still take part in its warp's shuffles.
  template <class Group>
  DITFUSE_HOST_DEVICE void run_row(Group& group, const RopeSide& side, uint32_t row,
                                   bool live) const {
    const uint32_t token = side.across_heads ? row : row / side.heads;
    const int begin = side.across_heads ? 0 : static_cast<int>(row - token * side.heads);
    const int end = !live ? begin : side.across_heads ? side.heads : begin + 1;

    NormStats stats{0.0f, 1.0f};
    if (norm != Norm::kNone) {
      stats = compute_norm_stats(group, side.constants, norm == Norm::kLayer, [&](auto&& f) {
        for (int head = begin; head < end; ++head) {
          const Span x = side.x.at(token, head);
          group.each_tile(head_size, [&](const auto& tile) { f(tile, tile.load(x)); });
        }
      });
    }
    for (int head = begin; head < end; ++head) finish_head(group, side, token, head, stats);
  }

 private:
  template <class Group>
  DITFUSE_HOST_DEVICE void finish_head(Group& group, const RopeSide& side, uint32_t token, int head,
                                       const NormStats& stats) const {
    const auto normalized = [&](const auto& tile, Part part) {
      auto values = tile.load(channels(part, side.x.at(token, head)));
      run_stages(
          tile, values, Normalize{stats},
          Affine<HeadVector>{{*this, side.weight, head, part}, {*this, side.bias, head, part}});
      return values;
    };

    const Span out = side.out.at(token, head);
    group.each_tile(rotary_size / 2, [&](const auto& tile) {
      auto a = normalized(tile, Part::kFirsts);
      auto b = normalized(tile, Part::kSeconds);
      each_pair(tile, token, head, [&](int i, auto... tables) { rotate(a[i], b[i], tables...); });
      tile.store(channels(Part::kFirsts, out), a);
      tile.store(channels(Part::kSeconds, out), b);
    });
    group.each_tile(head_size - rotary_size, [&](const auto& tile) {
      tile.store(channels(Part::kUnrotated, out), normalized(tile, Part::kUnrotated));
    });
  }
};

// The backward of one side of a call with a norm: the transposed rotation, and then the norm's
// derivative. side.out receives the input's gradient, and may be absent.
struct RopeBackward : RopeSettings {
  RopeSide side;
  HeadOperand grad;

  static std::string name() { return "qk_norm_rope_backward"; }
  static constexpr bool kTakesIndex = false, kTakesTurns = false;
  DITFUSE_HOST_DEVICE int choice(uint32_t) const { return 0; }
};

struct GeneralRopeBackward : RopeBackward {
  template <class Group, class Sink, class WithNext>
  DITFUSE_HOST_DEVICE void backward_row(Group& group, const Sink& sink, uint32_t row, int,
                                        const WithNext&) const {
    const uint32_t token = side.across_heads ? row : row / side.heads;
    const int begin = side.across_heads ? 0 : static_cast<int>(row - token * side.heads);
    const int end = side.across_heads ? side.heads : begin + 1;
    const auto weighted = [&](const auto& tile, Span weights, auto values) {
      if (!side.weight.present()) return values;
      const auto factors = tile.load(weights);
      tile.each([&](int i) { values[i] *= factors[i]; });
      return values;
    };

    const NormGradStats grad_stats =
        compute_norm_grad_stats(group, side.constants, norm == Norm::kLayer, [&](auto&& f) {
          for (int head = begin; head < end; ++head) {
            each_part(group, token, head, [&](const auto& tile, Part part, const auto& g) {
              const auto x = tile.load(channels(part, side.x.at(token, head)));
              f(tile, x, weighted(tile, weight_of(part, head), g));
            });
          }
        });
    for (int head = begin; head < end; ++head) {
      each_part(group, token, head, [&](const auto& tile, Part part, const auto& g) {
        auto result = weighted(tile, weight_of(part, head), g);
        const auto add = [&](Slot slot, auto&& value) {
          if (!sink.wants(slot)) return;
          const Span sums = sink.accumulators.span(sink.pass.sums[slot]);
          const Span own = channels(part, sums.from(int64_t{head - begin} * head_size));
          auto totals = tile.load(own);
          tile.each([&](int i) { totals[i] += value(i); });
          tile.store(own, totals);
        };
        auto n = tile.load(channels(part, side.x.at(token, head)));
        tile.each([&](int i) {
          n[i] = grad_stats.forward.normalize(n[i]);
          result[i] = grad_stats.input_gradient(n[i], result[i]);
        });
        add(kWeightSlot, [&](int i) { return g[i] * n[i]; });
        add(kBiasSlot, [&](int i) { return g[i]; });
        if (side.out.present()) tile.store(channels(part, side.out.at(token, head)), result);
      });
    }
  }

 private:
  DITFUSE_HOST_DEVICE Span weight_of(Part part, int head) const {
    return side.weight.present() ? channels(part, side.weight.of_head(head)) : Span{};
  }

  // Calls f(tile, part, g) for all of a head's channels, where g is the gradient with respect to
  // the rotation's input.
  template <class Group, class F>
  DITFUSE_HOST_DEVICE void each_part(Group& group, uint32_t token, int head, F&& f) const {
    const Span incoming = grad.at(token, head);
    group.each_tile(rotary_size / 2, [&](const auto& tile) {
      auto a = tile.load(channels(Part::kFirsts, incoming));
      auto b = tile.load(channels(Part::kSeconds, incoming));
      each_pair(tile, token, head, [&](int i, auto... tables) { rotate(a[i], b[i], tables...); });
      f(tile, Part::kFirsts, a);
      f(tile, Part::kSeconds, b);
    });
    group.each_tile(head_size - rotary_size, [&](const auto& tile) {
      f(tile, Part::kUnrotated, tile.load(channels(Part::kUnrotated, incoming)));
    });
  }
};

void run_cpu(const Rope& rope);
void run_cpu(const Backward<RopeBackward>& job);
void run_cuda(const Rope& rope, const Stream& stream);
void run_cuda(const Backward<RopeBackward>& job, const Stream& stream);

}  // namespace ditfuse
