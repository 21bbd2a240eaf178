// Norm and rotary embedding of q and k. A pair (a, b) becomes
//   (a cos_a - b sin_a,  b cos_b + a sin_b),
// where a table of one value a pair serves both channels. Everything is float32 until the result is
// rounded, once. This file holds the general program; rope_packed.cuh is the fast CUDA kernel.
#pragma once

#include <string>

#include "common/stream.h"
#include "row/engine.h"

namespace ditfuse {

// An operand whose rows are tokens and whose columns are the channels of one head.
struct HeadOperand {
  Operand tokens;
  int64_t head_step = 0;

  DITFUSE_SHARED bool present() const { return tokens.present(); }
  DITFUSE_SHARED Span at(uint32_t token, int head) const {
    return tokens.row(token).offset(head * head_step);
  }
  DITFUSE_SHARED Span of_head(int head) const {
    return tokens.first_row().offset(head * head_step);
  }
};

// q, or k.
struct RopeSide {
  int64_t tokens = 0;
  int heads = 0;
  bool across_heads = false;  // one statistic a token, not one a head
  Population population{};
  HeadOperand x, out, weight, bias;

  DITFUSE_SHARED int64_t rows() const { return across_heads ? tokens : tokens * heads; }
};

DITFUSE_SHARED void rotate(float& a, float& b, float cos_a, float sin_a, float cos_b, float sin_b) {
  const float first = fmaf(a, cos_a, -(b * sin_a));
  b = fmaf(b, cos_b, a * sin_b);
  a = first;
}

struct Rope {
  enum class Norm : uint8_t { kNone, kRms, kLayer };

  RopeSide sides[2];
  HeadOperand cos, sin;
  int head_size;
  int rotary_size;  // 0 without tables
  Norm norm;
  bool interleaved;
  bool table_per_pair;

  static std::string name() { return "qk_norm_rope"; }

  // One row is a head, or a token when its heads share a statistic. `live` is false for a team
  // without a row, which must still join its warp's shuffles.
  template <class Team>
  DITFUSE_SHARED void run_row(Team& team, const RopeSide& side, uint32_t row, bool live) const {
    const uint32_t token = side.across_heads ? row : row / side.heads;
    const int begin = side.across_heads ? 0 : static_cast<int>(row - token * side.heads);
    const int end = !live ? begin : side.across_heads ? side.heads : begin + 1;

    Statistics statistics{0.0f, 1.0f};
    if (norm != Norm::kNone) {
      statistics = measure(team, side.population, norm == Norm::kLayer, [&](auto&& f) {
        for (int head = begin; head < end; ++head) {
          const Span x = side.x.at(token, head);
          team.each_tile(head_size, [&](const auto& tile) { f(tile, tile.fetch(x)); });
        }
      });
    }
    for (int head = begin; head < end; ++head) finish_head(team, side, token, head, statistics);
  }

 private:
  template <class Team>
  DITFUSE_SHARED void finish_head(Team& team, const RopeSide& side, uint32_t token, int head,
                                  const Statistics& statistics) const {
    // Each of these picks some of a head's channels.
    const auto firsts = [&](Span span) { return interleaved ? span.every_other() : span; };
    const auto seconds = [&](Span span) {
      return firsts(span.from(interleaved ? 1 : rotary_size / 2));
    };
    const auto unrotated = [&](Span span) { return span.from(rotary_size); };

    const auto normalized = [&](const auto& tile, const auto& channels) {
      auto values = tile.fetch(channels(side.x.at(token, head)));
      tile.each([&](int i) { values[i] = statistics.normalize(values[i]); });
      if (side.weight.present()) {
        const auto weights = tile.fetch(channels(side.weight.of_head(head)));
        tile.each([&](int i) { values[i] *= weights[i]; });
      }
      if (side.bias.present()) {
        const auto biases = tile.fetch(channels(side.bias.of_head(head)));
        tile.each([&](int i) { values[i] += biases[i]; });
      }
      return values;
    };

    const Span out = side.out.at(token, head);
    team.each_tile(rotary_size / 2, [&](const auto& tile) {
      auto a = normalized(tile, firsts);
      auto b = normalized(tile, seconds);
      const Span cosines = cos.at(token, head);
      const Span sines = sin.at(token, head);
      const auto cos_a = tile.fetch(table_per_pair ? cosines : firsts(cosines));
      const auto sin_a = tile.fetch(table_per_pair ? sines : firsts(sines));
      const auto cos_b = tile.fetch(table_per_pair ? cosines : seconds(cosines));
      const auto sin_b = tile.fetch(table_per_pair ? sines : seconds(sines));
      tile.each([&](int i) { rotate(a[i], b[i], cos_a[i], sin_a[i], cos_b[i], sin_b[i]); });
      tile.store(firsts(out), a);
      tile.store(seconds(out), b);
    });
    team.each_tile(head_size - rotary_size, [&](const auto& tile) {
      tile.store(unrotated(out), normalized(tile, unrotated));
    });
  }
};

void run_cpu(const Rope& rope);
void run_cuda(const Rope& rope, const Stream& stream);

}  // namespace ditfuse
