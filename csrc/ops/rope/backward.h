// The backward of one side of qk_norm_rope: the rotation transposed, then the norm's derivative,
// in float32 with each gradient rounded once. backward_packed.cuh is the fast CUDA program.
// Without a norm the forward kernels serve, with `transposed` set.
#pragma once

#include "backward/slopes.h"
#include "backward/totals.h"
#include "ops/rope/rope.h"

namespace ditfuse {

// side.out is the input's gradient, and may be absent.
struct RopeBackward : RopeSettings {
  RopeSide side;
  HeadOperand grad;

  static std::string name() { return "qk_norm_rope_backward"; }
  static constexpr bool kTakesIndex = false;
  DITFUSE_SHARED int pick(uint32_t) const { return 0; }
};

struct GeneralRopeBackward : RopeBackward, AnyTeam {
  template <class Team, class Sink, class WithNext>
  DITFUSE_SHARED void differentiate(Team& team, const Sink& sink, uint32_t row, int,
                                    const WithNext&) const {
    const uint32_t token = side.across_heads ? row : row / side.heads;
    const int begin = side.across_heads ? 0 : static_cast<int>(row - token * side.heads);
    const int end = side.across_heads ? side.heads : begin + 1;
    const auto weighted = [&](const auto& tile, Span weights, auto values) {
      if (!side.weight.present()) return values;
      const auto factors = tile.fetch(weights);
      tile.each([&](int i) { values[i] *= factors[i]; });
      return values;
    };

    const Slopes slopes =
        measure_slopes(team, side.population, norm == Norm::kLayer, [&](auto&& f) {
          for (int head = begin; head < end; ++head) {
            each_part(team, token, head, [&](const auto& tile, Part part, const auto& g) {
              const auto x = tile.fetch(channels(part, side.x.at(token, head)));
              f(tile, x, weighted(tile, weight_of(part, head), g));
            });
          }
        });
    for (int head = begin; head < end; ++head) {
      each_part(team, token, head, [&](const auto& tile, Part part, const auto& g) {
        auto result = weighted(tile, weight_of(part, head), g);
        const auto add = [&](Term term, auto&& value) {
          if (!sink.wants(term)) return;
          const Span sums = sink.store.span(sink.pass.sums[term]);
          const Span own = channels(part, sums.from(int64_t{head - begin} * head_size));
          auto totals = tile.fetch(own);
          tile.each([&](int i) { totals[i] += value(i); });
          tile.store(own, totals);
        };
        auto n = tile.fetch(channels(part, side.x.at(token, head)));
        tile.each([&](int i) {
          n[i] = slopes.statistics.normalize(n[i]);
          result[i] = slopes.input_gradient(n[i], result[i]);
        });
        add(kWeightTerm, [&](int i) { return g[i] * n[i]; });
        add(kBiasTerm, [&](int i) { return g[i]; });
        if (side.out.present()) tile.store(channels(part, side.out.at(token, head)), result);
      });
    }
  }

 private:
  DITFUSE_SHARED Span weight_of(Part part, int head) const {
    return side.weight.present() ? channels(part, side.weight.of_head(head)) : Span{};
  }

  // Calls f(tile, part, the gradient before the rotation) for all of a head's channels.
  template <class Team, class F>
  DITFUSE_SHARED void each_part(Team& team, uint32_t token, int head, F&& f) const {
    const Span incoming = grad.at(token, head);
    team.each_tile(rotary_size / 2, [&](const auto& tile) {
      auto a = tile.fetch(channels(Part::kFirsts, incoming));
      auto b = tile.fetch(channels(Part::kSeconds, incoming));
      each_pair(tile, token, head, [&](int i, auto... tables) { rotate(a[i], b[i], tables...); });
      f(tile, Part::kFirsts, a);
      f(tile, Part::kSeconds, b);
    });
    team.each_tile(head_size - rotary_size, [&](const auto& tile) {
      f(tile, Part::kUnrotated, tile.fetch(channels(Part::kUnrotated, incoming)));
    });
  }
};

void run_cpu(const Backward<RopeBackward>& job);
void run_cuda(const Backward<RopeBackward>& job, const Stream& stream);

}  // namespace ditfuse
