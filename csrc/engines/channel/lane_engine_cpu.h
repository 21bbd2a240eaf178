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

// Several channels over one chunk of positions. The processor prefetches only a long run of
// channels, and it can overlap the work on small planes only if it is given several at once.
struct WideBlock {
  static constexpr int kMaxChannels = kShortTile;
  static constexpr int kMaxPlanes = kShortTile / kLanes;

  const ChannelPass& pass;
  ChannelBlock chunk;
  uint32_t first_channel;  // within the sample
  int channels;

  // Counts through the batch, as the programs do.
  int64_t channel(int i) const { return chunk.sample * pass.shape.channels + first_channel + i; }

  ChannelPartials::Entry& entry(const ChannelPartials& partials, int i) const {
    return partials.of(channel(i))[chunk.chunk];
  }

  DenseRow row(const Operand& operand, int i, uint32_t position) const {
    if (!operand.present()) return {};
    return dense_row(
        pass.at(operand, chunk.sample, first_channel + i, chunk.first_position + position));
  }

  ChannelRows rows(int i, uint32_t position) const {
    return {row(pass.inputs[0], i, position), row(pass.inputs[1], i, position),
            row(pass.output, i, position)};
  }
};

// Calls f(block) in parallel.
template <class F>
inline void each_block(const ChannelPass& given, const F& f) {
  const ChannelShape& shape = given.shape;
  ChannelPass pass = given;
  const int64_t most = shape.planar ? std::max<int64_t>(kShortTile / padded(shape.positions), 1)
                                    : WideBlock::kMaxChannels;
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
    for (auto& values : values_) std::fill_n(values, padded(block.channels), 0.0f);
  }

  template <class Program>
  ChannelColumns(const WideBlock& block, const Program& program) : ChannelColumns(block) {
    for (int channel = 0; channel < block.channels; ++channel) {
      const auto own = program.coefficients(block.channel(channel));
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

// A channel's coefficients, with the interface of ChannelColumns.
template <class Program>
struct PlaneCoefficients {
  typename Program::Coefficients own;

  template <class Tile>
  auto of(const Tile&) const {
    return [this](int i) { return broadcast(own[i]); };
  }
};

// Consecutive elements of a block.
template <class Coefficients>
struct Run {
  const Coefficients& coefficients;
  ChannelRows rows;
  int64_t begin, end;
  int plane;       // within the block, if that is planar
  int64_t offset;  // takes a column to its place in a buffer of kShortTile for the whole batch
};

// These two cut a block into batches of runs. They call f(each_run) for each batch, where
// each_run(g) calls g(run) for the batch's runs, and may be called any number of times.
template <class Program, class F>
inline void each_batch_of_planes(const Program& program, const WideBlock& block, F&& f) {
  PlaneCoefficients<Program> coefficients[WideBlock::kMaxPlanes];
  for (int plane = 0; plane < block.channels; ++plane)
    coefficients[plane] = {program.coefficients(block.channel(plane))};
  const int64_t count = block.chunk.positions;
  for (int64_t begin = 0; begin < count; begin += kShortTile) {
    const int64_t end = std::min<int64_t>(begin + kShortTile, count);
    f([&](auto&& g) {
      for (int plane = 0; plane < block.channels; ++plane)
        g(Run<PlaneCoefficients<Program>>{coefficients[plane], block.rows(plane, 0), begin, end,
                                          plane, plane * padded(count) - begin});
    });
  }
}

template <class Program, class F>
inline void each_batch_of_positions(const Program& program, const WideBlock& block, F&& f) {
  using Columns = ChannelColumns<kCoefficients<Program>>;
  const Columns coefficients(block, program);
  for (uint32_t position = 0; position < block.chunk.positions; ++position) {
    const Run<Columns> run{coefficients, block.rows(0, position), 0, block.channels, 0, 0};
    f([&](auto&& g) { g(run); });
  }
}

// A channels-last reduction takes a tile from each of several positions in turn, and the processor
// does not foresee those loads.
class PositionPrefetcher {
 public:
  explicit PositionPrefetcher(const WideBlock& block) {
    const ChannelPass& pass = block.pass;
    const int64_t bytes = block.channels * pass.inputs[0].column_stride;
    const int64_t positions = std::max<int64_t>(kDistanceBytes / bytes, kChannelUnroll);
    for (int i = 0; i < kMaxChannelInputs; ++i) offsets_[i] = positions * pass.inputs[i].row_stride;
  }

  // Asks for the tile's channels at a later position. Past the tensor's end this does no harm,
  // because a prefetch cannot fault.
  template <class Tile>
  void operator()(const Tile& tile, const ChannelRows& rows) const {
    tile.prefetch({rows.first.data + offsets_[0], rows.first.dtype});
    if (rows.second.present()) tile.prefetch({rows.second.data + offsets_[1], rows.second.dtype});
  }

 private:
  static constexpr int64_t kDistanceBytes = 4096;
  int64_t offsets_[kMaxChannelInputs];
};

// Reduces a channels-last block. add(partial, count, k, tile, rows, steps) is the program's `add`,
// for the `steps` positions in `rows`.
template <class Program, class Add>
inline void reduce_positions(const Program& program, const WideBlock& block, Add add) {
  const ChannelColumns<kCoefficients<Program>> coefficients(block, program);
  ChannelColumns<2> partials(block);
  const PositionPrefetcher prefetch(block);
  const auto positions = static_cast<int>(block.chunk.positions);
  for (int done = 0; done < positions;) {
    const int steps = positions - done >= kChannelUnroll ? kChannelUnroll : 1;
    ChannelRows rows[kChannelUnroll];
    for (int step = 0; step < steps; ++step) rows[step] = block.rows(0, done + step);
    each_tile(0, block.channels, [&](const auto& tile) {
      for (int step = 0; step < steps; ++step) prefetch(tile, rows[step]);
      float *const first = partials[0] + tile.begin, *const second = partials[1] + tile.begin;
      const Pair<Lanes> partial = add(Pair<Lanes>{load_lanes(first), load_lanes(second)}, done,
                                      coefficients.of(tile), tile, rows, steps);
      store_lanes(first, partial.first);
      store_lanes(second, partial.second);
    });
    done += steps;
  }
  for (int channel = 0; channel < block.channels; ++channel) {
    block.entry(program.partials, channel) = {{partials[0][channel], partials[1][channel]}};
  }
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
