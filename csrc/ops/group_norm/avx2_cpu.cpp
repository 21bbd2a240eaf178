#ifdef __x86_64__
#include "ops/avx2_cpu.h"

#include "engines/channel/lane_engine_cpu.h"
#include "ops/group_norm/planes_cpu.h"
#include "ops/lane_activations_cpu.h"
#include "ops/lane_stages_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

// Each kernel has SiLU as a branch, and uses a program only for its coefficients.
using SumsProgram = ChannelGradientSumsProgram<false>;

template <class Coefficients, class Tile>
Pair<Lanes> load_normalized_and_gradient(bool silu, const Coefficients& k, const Tile& tile,
                                         const ChannelRows& rows) {
  const Lanes n = (tile.load(rows.first) - k(0)) * k(1);
  if (!silu) return {n, tile.load(rows.second)};
  const Lanes slopes = derivative(Silu{}, fma(n, k(2), k(3)));
  return {n, tile.load(rows.second) * slopes};
}

[[gnu::flatten]] void reduce_plane(const ChannelMoments& op, const WideBlock& block) {
  const DenseRow x = block.rows(0).first;
  const uint32_t count = block.chunk.positions;
  const double total = sum_row(
      count, [&](const auto& tile, const Lanes& partial) { return partial + tile.load(x); });
  const float estimate = static_cast<float>(total) / static_cast<float>(count);
  const Pair<double> sums = sum_row_twice(count, [&](const auto& tile, const Pair<Lanes>& partial) {
    const Lanes difference = tile.load(x) - broadcast(estimate);
    return Pair<Lanes>{partial.first + difference, fma(difference, difference, partial.second)};
  });
  op.partials.of(block.first_channel())[block.chunk.chunk] = {
      corrected_moments(estimate, sums, count)};
}

[[gnu::flatten]] void reduce_channels(const ChannelMoments& op, const WideBlock& block) {
  reduce_positions(
      op, block,
      [&](const Pair<Lanes>& moments, int count, const auto&, const auto& tile,
          const ChannelRows* rows, int steps) {
        const Lanes center = count == 0 ? tile.load(rows[0].first) : moments.first;
        Lanes sum = broadcast(0.0f), squares = sum;
        for (int step = 0; step < steps; ++step) {
          const Lanes difference = tile.load(rows[step].first) - center;
          sum = sum + difference;
          squares = fma(difference, difference, squares);
        }
        const Lanes change = sum * broadcast(reciprocal(static_cast<float>(count + steps)));
        return Pair<Lanes>{center + change, moments.second + fma(-sum, change, squares)};
      });
}

[[gnu::flatten]] void reduce_plane(const SumsProgram& op, const WideBlock& block) {
  const auto own = op.coefficients(block.first_channel());
  const auto k = [&](int i) { return broadcast(own[i]); };
  const ChannelRows rows = block.rows(0);
  const Pair<double> sums =
      sum_row_twice(block.chunk.positions, [&](const auto& tile, const Pair<Lanes>& partial) {
        const auto [n, u] = load_normalized_and_gradient(op.silu, k, tile, rows);
        return Pair<Lanes>{partial.first + u, fma(u, n, partial.second)};
      });
  op.partials.of(block.first_channel())[block.chunk.chunk] = {
      {static_cast<float>(sums.first), static_cast<float>(sums.second)}};
}

[[gnu::flatten]] void reduce_channels(const SumsProgram& op, const WideBlock& block) {
  reduce_positions(op, block,
                   [&](const Pair<Lanes>& sums, int, const auto& k, const auto& tile,
                       const ChannelRows* rows, int steps) {
                     Lanes first = broadcast(0.0f), second = first;
                     for (int step = 0; step < steps; ++step) {
                       const auto [n, u] =
                           load_normalized_and_gradient(op.silu, k, tile, rows[step]);
                       first = first + u;
                       second = fma(u, n, second);
                     }
                     return Pair<Lanes>{sums.first + first, sums.second + second};
                   });
}

template <class Program>
bool reduce(const Program& program) {
  if (!is_dense(program.pass)) return false;
  each_block(program.pass, [&](const WideBlock& block) {
    if (program.pass.shape.planar) return reduce_plane(program, block);
    reduce_channels(program, block);
  });
  return true;
}

template <class Program, class Element>
bool map(const Program& program, Element element) {
  if (!is_dense(program.pass)) return false;
  each_block(program.pass, [&](const WideBlock& block) { map_block(program, block, element); });
  return true;
}

}  // namespace

bool run(const ChannelMoments& op) { return reduce(op); }

bool run(const ChannelGradientSums& op) { return reduce(SumsProgram{op}); }

bool run(const GroupNormOutput& op) {
  return map(GroupNormOutputProgram<false>{op, {}},
             [silu = op.silu](const auto& k, const auto& tile, const ChannelRows& rows) {
               const Lanes y = fma(tile.load(rows.first) - k(0), k(1), k(2));
               return silu ? value(Silu{}, y) : y;
             });
}

bool run(const GroupNormInputGradient& op) {
  return map(GroupNormInputGradientProgram<false>{op},
             [silu = op.silu](const auto& k, const auto& tile, const ChannelRows& rows) {
               const auto [n, u] = load_normalized_and_gradient(silu, k, tile, rows);
               return fma(-n, k(5), u * k(2) - k(4)) * k(1);
             });
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
