// group_norm's reductions over contiguous planes on the CPU. A chunk stays in the cache, so it is
// summed as a norm's row is. Merging the running results of many lanes would cost more than reading
// a small plane.
#pragma once

#include "common/cpu.h"
#include "common/tile_cpu.h"
#include "common/variant.h"
#include "ops/group_norm/backward.h"

namespace ditfuse {

// `sums` are those of the differences from `estimate`, and of their squares. The first corrects the
// estimate, so that a constant plane has exactly its value as its mean.
inline Pair<float> corrected_moments(float estimate, Pair<double> sums, uint32_t count) {
  const double change = sums.first / count;
  return {static_cast<float>(estimate + change),
          static_cast<float>(sums.second - sums.first * change)};
}

class PlaneChunk {
 public:
  PlaneChunk(const ChannelPass& pass, int64_t number)
      : pass_(pass), block_(pass, static_cast<uint32_t>(number)) {}

  Pair<float> reduce(const ChannelMoments&) const {
    double total = 0.0;
    each_tile([&](const auto& tile) {
      const auto x = tile.load(input(0));
      total += tile.reduce(Sum{}, [&](int i, float partial) { return partial + x[i]; });
    });
    const float estimate = static_cast<float>(total) / static_cast<float>(block_.positions);
    Pair<double> sums{0, 0};
    each_tile([&](const auto& tile) {
      const auto x = tile.load(input(0));
      sums.first +=
          tile.reduce(Sum{}, [&](int i, float partial) { return partial + (x[i] - estimate); });
      sums.second += tile.reduce(
          Sum{}, [&](int i, float partial) { return add_square(x[i], estimate, partial); });
    });
    return corrected_moments(estimate, sums, block_.positions);
  }

  template <bool kSilu>
  Pair<float> reduce(const ChannelGradientSumsProgram<kSilu>& program) const {
    const auto k = program.coefficients(channel());
    Pair<double> sums{0, 0};
    each_tile([&](const auto& tile) {
      auto n = tile.load(input(0)), u = tile.load(input(1));
      tile.each([&](int i) {
        const Pair<float> both = normalized_and_gradient<kSilu>(k, {{n[i], u[i]}});
        n[i] = both.first;
        u[i] = both.second;
      });
      sums.first += tile.reduce(Sum{}, [&](int i, float partial) { return partial + u[i]; });
      sums.second +=
          tile.reduce(Sum{}, [&](int i, float partial) { return fmaf(u[i], n[i], partial); });
    });
    return {static_cast<float>(sums.first), static_cast<float>(sums.second)};
  }

  ChannelPartials::Entry& entry(const ChannelPartials& partials) const {
    return partials.of(channel())[block_.chunk];
  }

 private:
  int64_t channel() const { return block_.sample * pass_.shape.channels + block_.channel_block; }

  Span input(int i) const {
    return pass_.at(pass_.inputs[i], block_.sample, block_.channel_block, block_.first_position);
  }

  template <class F>
  void each_tile(F&& f) const {
    for (int64_t begin = 0; begin < block_.positions; begin += kShortTile)
      f(CpuTile<kShortTile>(begin, block_.positions));
  }

  const ChannelPass& pass_;
  ChannelBlock block_;
};

template <class Program>
void reduce_planes(const Program& program) {
  cpu_variant<Program>.count_launch();
  const ChannelPass& pass = program.pass;
  parallel_for(pass.blocks(), ceil_div(pass.shape.positions, pass.plan.chunks),
               [&](int64_t number) {
                 const PlaneChunk chunk(pass, number);
                 chunk.entry(program.partials) = {chunk.reduce(program)};
               });
}

}  // namespace ditfuse
