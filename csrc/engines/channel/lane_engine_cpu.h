// The channel engine for the AVX2 kernels. Its blocks cover the same chunks of positions as those
// of engine_cpu.h, and a lane's coefficients and inputs are Lanes instead of floats.
#pragma once

#include "common/lane_tile_cpu.h"
#include "engines/channel/engine.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

inline bool is_dense(const ChannelPass& pass) {
  return are_dense(pass.inputs[0], pass.inputs[1], pass.output);
}

// A pass's operands, from one element on. All but the first may be absent.
struct ChannelRows {
  DenseRow first, second, output;
};

// A run of one plane, or several channels of a run of positions.
struct WideBlock {
  // The processor prefetches only a long run of consecutive channels.
  static constexpr int kMaxChannels = 512;

  const ChannelPass& pass;
  ChannelBlock chunk;
  uint32_t channel;  // the first, within the sample
  int channels;

  // Counts through the batch, as the programs do.
  int64_t first_channel() const { return chunk.sample * pass.shape.channels + channel; }

  DenseRow row(const Operand& operand, uint32_t position) const {
    if (!operand.present()) return {};
    return dense_row(pass.at(operand, chunk.sample, channel, chunk.first_position + position));
  }

  ChannelRows rows(uint32_t position) const {
    return {row(pass.inputs[0], position), row(pass.inputs[1], position),
            row(pass.output, position)};
  }
};

// Calls f(block) in parallel.
template <class F>
inline void each_block(const ChannelPass& given, const F& f) {
  const ChannelShape& shape = given.shape;
  ChannelPass pass = given;
  const int64_t most = shape.planar ? 1 : WideBlock::kMaxChannels;
  pass.plan.channel_blocks = static_cast<uint32_t>(ceil_div(shape.channels, most));
  const int64_t elements =
      ceil_div(shape.samples * shape.channels * shape.positions, pass.blocks());
  parallel_ranges(pass.blocks(), elements, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const ChannelBlock chunk(pass, static_cast<uint32_t>(number));
      const int64_t channel = chunk.channel_block * most;
      f(WideBlock{pass, chunk, static_cast<uint32_t>(channel),
                  static_cast<int>(std::min(shape.channels - channel, most))});
    }
  });
}

// kCount floats for each channel of a channels-last block. They start as 0.
template <int kCount>
class ChannelColumns {
 public:
  explicit ChannelColumns(const WideBlock& block) {
    for (auto& values : values_)
      std::fill_n(values, ceil_div(block.channels, kLanes) * kLanes, 0.0f);
  }

  template <class Program>
  ChannelColumns(const WideBlock& block, const Program& program) : ChannelColumns(block) {
    for (int channel = 0; channel < block.channels; ++channel) {
      const auto own = program.coefficients(block.first_channel() + channel);
      for (int i = 0; i < kCount; ++i) values_[i][channel] = own[i];
    }
  }

  float* operator[](int i) { return values_[i]; }

  // Returns k, where k(i) gives coefficient i of the tile's channels.
  template <class Tile>
  auto of(const Tile& tile) const {
    return [this, begin = tile.begin](int i) { return load_lanes(values_[i] + begin); };
  }

 private:
  alignas(64) float values_[kCount][WideBlock::kMaxChannels];
};

template <class Program>
inline constexpr int kCoefficients = sizeof(typename Program::Coefficients) / sizeof(float);

// Stores element(k, tile, rows), where k(i) gives the program's coefficient i for the tile.
template <class Program, class Element>
[[gnu::flatten]] void map_block(const Program& program, const WideBlock& block, Element element) {
  if (block.pass.shape.planar) {
    const auto own = program.coefficients(block.first_channel());
    const ChannelRows rows = block.rows(0);
    return each_tile(0, block.chunk.positions, [&](const auto& tile) {
      tile.store(rows.output, element([&](int i) { return broadcast(own[i]); }, tile, rows));
    });
  }
  const ChannelColumns<kCoefficients<Program>> coefficients(block, program);
  for (uint32_t position = 0; position < block.chunk.positions; ++position) {
    const ChannelRows rows = block.rows(position);
    each_tile(0, block.channels, [&](const auto& tile) {
      tile.store(rows.output, element(coefficients.of(tile), tile, rows));
    });
  }
}

// Reduces a channels-last block. add(partial, count, k, tile, rows, steps) is the program's `add`,
// for the `steps` positions in `rows`.
template <class Program, class Add>
inline void reduce_positions(const Program& program, const WideBlock& block, Add add) {
  const ChannelColumns<kCoefficients<Program>> coefficients(block, program);
  ChannelColumns<2> partials(block);
  const auto positions = static_cast<int>(block.chunk.positions);
  for (int done = 0; done < positions;) {
    const int steps = positions - done >= kChannelUnroll ? kChannelUnroll : 1;
    ChannelRows rows[kChannelUnroll];
    for (int step = 0; step < steps; ++step) rows[step] = block.rows(done + step);
    each_tile(0, block.channels, [&](const auto& tile) {
      float *const first = partials[0] + tile.begin, *const second = partials[1] + tile.begin;
      const Pair<Lanes> partial = add(Pair<Lanes>{load_lanes(first), load_lanes(second)}, done,
                                      coefficients.of(tile), tile, rows, steps);
      store_lanes(first, partial.first);
      store_lanes(second, partial.second);
    });
    done += steps;
  }
  for (int channel = 0; channel < block.channels; ++channel) {
    program.partials.of(block.first_channel() + channel)[block.chunk.chunk] = {
        {partials[0][channel], partials[1][channel]}};
  }
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
