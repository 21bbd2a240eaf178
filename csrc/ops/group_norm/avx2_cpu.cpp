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

// The sigmoids of a batch of runs. The exponentials get a loop of their own, because the processor
// overlaps the tiles of a loop only if each has a short chain of steps.
class Sigmoids {
 public:
  template <class EachRun, class Input>
  void prepare(EachRun&& each_run, Input&& input) {
    each_run([&](const auto& run) {
      each_tile(run.begin, run.end, [&](const auto& tile) {
        const Lanes y = input(run, tile);
        store_lanes(denominators_ + (run.offset + tile.begin), sigmoid_denominator(y));
      });
    });
  }

  template <class Run, class Tile>
  Lanes at(const Run& run, const Tile& tile) const {
    return reciprocal(load_lanes(denominators_ + (run.offset + tile.begin)));
  }

 private:
  alignas(64) float denominators_[kShortTile];
};

// In the backward, k starts with the fields of a ChannelAffine, and n and u are as in backward.h.
template <class Coefficients, class Tile>
Lanes load_normalized(const Coefficients& k, const Tile& tile, const ChannelRows& rows) {
  return (tile.load(rows.first) - k(0)) * k(1);
}

// Finds n and u for a batch of runs.
class OutputGradients {
 public:
  template <class EachRun>
  OutputGradients(bool silu, EachRun&& each_run) : silu_(silu) {
    if (!silu) return;
    sigmoids_.prepare(each_run, [&](const auto& run, const auto& tile) {
      const auto k = run.coefficients.of(tile);
      const Lanes n = load_normalized(k, tile, run.rows);
      store_lanes(normalized_ + (run.offset + tile.begin), n);
      return fma(n, k(2), k(3));
    });
  }

  template <class Run, class Tile>
  Pair<Lanes> at(const Run& run, const Tile& tile) const {
    const auto k = run.coefficients.of(tile);
    if (!silu_) return {load_normalized(k, tile, run.rows), tile.load(run.rows.second)};
    const Lanes n = load_lanes(normalized_ + (run.offset + tile.begin));
    const Lanes slopes =
        logistic_product_derivative(fma(n, k(2), k(3)), sigmoids_.at(run, tile), broadcast(1.0f));
    return {n, tile.load(run.rows.second) * slopes};
  }

 private:
  Sigmoids sigmoids_;
  alignas(64) float normalized_[kShortTile];
  bool silu_;
};

[[gnu::flatten]] void reduce_planes(const ChannelMoments& op, const WideBlock& block) {
  const uint32_t count = block.chunk.positions;
  float estimates[WideBlock::kMaxPlanes];
  for (int plane = 0; plane < block.channels; ++plane) {
    const DenseRow x = block.rows(plane, 0).first;
    const double total = sum_row(
        count, [&](const auto& tile, const Lanes& partial) { return partial + tile.load(x); });
    estimates[plane] = static_cast<float>(total) / static_cast<float>(count);
  }
  for (int plane = 0; plane < block.channels; ++plane) {
    const DenseRow x = block.rows(plane, 0).first;
    const Pair<double> sums =
        sum_row_twice(0, count, [&](const auto& tile, const Pair<Lanes>& partial) {
          const Lanes difference = tile.load(x) - broadcast(estimates[plane]);
          return Pair<Lanes>{partial.first + difference,
                             fma(difference, difference, partial.second)};
        });
    block.entry(op.partials, plane) = {corrected_moments(estimates[plane], sums, count)};
  }
}

[[gnu::flatten]] void reduce_channels(const ChannelMoments& op, const WideBlock& block) {
  const auto add = [&](const Pair<Lanes>& moments, int count, const auto&, const auto& tile,
                       const ChannelRows* rows, int steps) {
    const Lanes center = count == 0 ? tile.load(rows[0].first) : moments.first;
    Lanes sum = broadcast(0.0f), squares = sum;
    for (int step = 0; step < steps; ++step) {
      const Lanes difference = tile.load(rows[step].first) - center;
      sum = sum + difference;
      squares = fma(difference, difference, squares);
    }
    const Lanes change = sum * broadcast(ditfuse::reciprocal(static_cast<float>(count + steps)));
    return Pair<Lanes>{center + change, moments.second + fma(-sum, change, squares)};
  };
  reduce_positions(op, block, add);
}

[[gnu::flatten]] void reduce_planes(const SumsProgram& op, const WideBlock& block) {
  Pair<double> totals[WideBlock::kMaxPlanes] = {};
  each_batch_of_planes(op, block, [&](auto&& each_run) {
    const OutputGradients gradients(op.silu, each_run);
    each_run([&](const auto& run) {
      const Pair<double> sums =
          sum_row_twice(run.begin, run.end, [&](const auto& tile, const Pair<Lanes>& partial) {
            const auto [n, u] = gradients.at(run, tile);
            return Pair<Lanes>{partial.first + u, fma(u, n, partial.second)};
          });
      totals[run.plane].first += sums.first;
      totals[run.plane].second += sums.second;
    });
  });
  for (int plane = 0; plane < block.channels; ++plane) {
    block.entry(op.partials, plane) = {
        {static_cast<float>(totals[plane].first), static_cast<float>(totals[plane].second)}};
  }
}

[[gnu::flatten]] void reduce_channels(const SumsProgram& op, const WideBlock& block) {
  const auto add = [&](const Pair<Lanes>& sums, int, const auto& k, const auto& tile,
                       const ChannelRows* rows, int steps) {
    Lanes first = broadcast(0.0f), second = first;
    for (int step = 0; step < steps; ++step) {
      const Lanes n = load_normalized(k, tile, rows[step]);
      Lanes u = tile.load(rows[step].second);
      if (op.silu) u = u * derivative(Silu{}, fma(n, k(2), k(3)));
      first = first + u;
      second = fma(u, n, second);
    }
    return Pair<Lanes>{sums.first + first, sums.second + second};
  };
  reduce_positions(op, block, add);
}

template <class Program>
bool reduce(const Program& program) {
  if (!is_dense(program.pass)) return false;
  each_block(program.pass, [&](const WideBlock& block) {
    if (program.pass.shape.planar) return reduce_planes(program, block);
    reduce_channels(program, block);
  });
  return true;
}

template <class Program, class Write>
[[gnu::flatten]] void map_block(const Program& program, const WideBlock& block, Write write) {
  if (block.pass.shape.planar) return each_batch_of_planes(program, block, write);
  each_batch_of_positions(program, block, write);
}

template <class Program, class Write>
bool map(const Program& program, Write write) {
  if (!is_dense(program.pass)) return false;
  each_block(program.pass, [&](const WideBlock& block) { map_block(program, block, write); });
  return true;
}

}  // namespace

bool run(const ChannelMoments& op) { return reduce(op); }

bool run(const ChannelGradientSums& op) { return reduce(SumsProgram{op}); }

bool run(const GroupNormOutput& op) {
  return map(GroupNormOutputProgram<false>{op, {}}, [silu = op.silu](auto&& each_run) {
    const auto load_affine = [&](const auto& run, const auto& tile) {
      const auto k = run.coefficients.of(tile);
      return fma(tile.load(run.rows.first) - k(0), k(1), k(2));
    };
    Sigmoids sigmoids;
    if (silu) sigmoids.prepare(each_run, load_affine);
    each_run([&](const auto& run) {
      each_tile(run.begin, run.end, [&](const auto& tile) {
        const Lanes y = load_affine(run, tile);
        tile.store(run.rows.output, silu ? y * sigmoids.at(run, tile) : y);
      });
    });
  });
}

bool run(const GroupNormInputGradient& op) {
  return map(GroupNormInputGradientProgram<false>{op}, [silu = op.silu](auto&& each_run) {
    const OutputGradients gradients(silu, each_run);
    each_run([&](const auto& run) {
      each_tile(run.begin, run.end, [&](const auto& tile) {
        const auto k = run.coefficients.of(tile);
        const auto [n, u] = gradients.at(run, tile);
        tile.store(run.rows.output, fma(-n, k(5), u * k(2) - k(4)) * k(1));
      });
    });
  });
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
