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

// Turns a pair's sines into those of the transposed rotation, which gives the gradient.
DITFUSE_SHARED void transpose_sines(float& sin_a, float& sin_b) {
  const float first = -sin_b;
  sin_b = -sin_a;
  sin_a = first;
}

// What q and k share.
struct RopeSettings {
  enum class Norm : uint8_t { kNone, kRms, kLayer };
  enum class Part : uint8_t { kFirsts, kSeconds, kUnrotated };

  HeadOperand cos, sin;
  int head_size;
  int rotary_size;  // 0 without tables
  Norm norm;
  bool interleaved;
  bool table_per_pair;
  bool transposed;  // for a backward

  DITFUSE_SHARED int table_width() const { return table_per_pair ? rotary_size / 2 : rotary_size; }

  // Picks some of a head's channels.
  DITFUSE_SHARED Span channels(Part part, Span head) const {
    if (part == Part::kUnrotated) return head.from(rotary_size);
    if (part == Part::kSeconds) head = head.from(interleaved ? 1 : rotary_size / 2);
    return interleaved ? head.every_other() : head;
  }

  // Calls f(i, cos_a, sin_a, cos_b, sin_b) for a tile of pairs.
  template <class Tile, class F>
  DITFUSE_SHARED void each_pair(const Tile& tile, uint32_t token, int head, F&& f) const {
    const auto read = [&](const HeadOperand& table, Part part) {
      const Span values = table.at(token, head);
      return tile.fetch(table_per_pair ? values : channels(part, values));
    };
    const auto cos_a = read(cos, Part::kFirsts), cos_b = read(cos, Part::kSeconds);
    auto sin_a = read(sin, Part::kFirsts), sin_b = read(sin, Part::kSeconds);
    if (transposed) tile.each([&](int i) { transpose_sines(sin_a[i], sin_b[i]); });
    tile.each([&](int i) { f(i, cos_a[i], sin_a[i], cos_b[i], sin_b[i]); });
  }
};

struct Rope : RopeSettings {
  RopeSide sides[2];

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
    const auto normalized = [&](const auto& tile, Part part) {
      auto values = tile.fetch(channels(part, side.x.at(token, head)));
      tile.each([&](int i) { values[i] = statistics.normalize(values[i]); });
      if (side.weight.present()) {
        const auto weights = tile.fetch(channels(part, side.weight.of_head(head)));
        tile.each([&](int i) { values[i] *= weights[i]; });
      }
      if (side.bias.present()) {
        const auto biases = tile.fetch(channels(part, side.bias.of_head(head)));
        tile.each([&](int i) { values[i] += biases[i]; });
      }
      return values;
    };

    const Span out = side.out.at(token, head);
    team.each_tile(rotary_size / 2, [&](const auto& tile) {
      auto a = normalized(tile, Part::kFirsts);
      auto b = normalized(tile, Part::kSeconds);
      each_pair(tile, token, head, [&](int i, auto... tables) { rotate(a[i], b[i], tables...); });
      tile.store(channels(Part::kFirsts, out), a);
      tile.store(channels(Part::kSeconds, out), b);
    });
    team.each_tile(head_size - rotary_size, [&](const auto& tile) {
      tile.store(channels(Part::kUnrotated, out), normalized(tile, Part::kUnrotated));
    });
  }
};

void run_cpu(const Rope& rope);
void run_cuda(const Rope& rope, const Stream& stream);

}  // namespace ditfuse
