// The channel engine, for ops on images whose coefficients or statistics belong to a channel. A
// thread keeps its channels' state in registers while it walks along the positions, so one program
// serves both layouts. A reduction is split into chunks of positions, which fills the card even
// with one sample. It leaves a partial result for every chunk, and a second launch combines those.
//
// A channel's number counts through the batch: sample * channels + channel.
//
// Every Program supplies
//   name(), kInputs, kBlocksPerSm
//   pass                               a ChannelPass
//   Coefficients, coefficients(channel)  a Floats array that the thread keeps for that channel
// A map also supplies
//   operator()(coefficients, inputs)   one element of the output, from one element of each input
// A reduction also supplies
//   partials                           where the results go
//   add(partial, count, coefficients, inputs)  adds an array of inputs to a partial result that
//                                      covers `count` elements and starts as two zeros; static
//   merge(a, count_a, b, count_b)      combines two partial results, neither of them empty
//
// A Combiner is the second launch. A group of threads works on each item. It supplies
//   name(), items(), partials_per_item()
//   operator()(item, group)            group.each(n, f) shares the calls f(0) to f(n - 1) among the
//                                      threads, and group.sum(pair) gives all of them the total
#pragma once

#include "common/tile.h"
#include "engines/channel/plan.h"

namespace ditfuse {

inline constexpr int kMaxChannelInputs = 2;

// The rows of a planar operand are its channels' planes, and those of any other are its positions.
struct ChannelPass {
  ChannelShape shape;
  ChannelPlan plan;
  Operand inputs[kMaxChannelInputs];
  Operand output;  // absent in a reduction

  static ChannelPass of(const ChannelShape& shape, bool on_cuda, const Operand& first,
                        const Operand& second = {}, const Operand& output = {}) {
    const int vector = kVectorBytes / float_size(first.dtype);
    const int64_t width = shape.planar ? shape.positions : shape.channels;
    const int lanes = packable(vector, width, {&first, &second, &output}) ? vector : 1;
    const ChannelPlan plan =
        on_cuda ? plan_channels(shape, lanes, !output.present()) : plan_channels_cpu(shape);
    return {shape, plan, {first, second}, output};
  }

  // The elements from this one on, along whichever axis is innermost.
  DITFUSE_HOST_DEVICE Span at(const Operand& operand, uint32_t sample, uint32_t channel,
                              uint32_t position) const {
    const auto rows = static_cast<uint32_t>(shape.planar ? shape.channels : shape.positions);
    return operand.row(sample * rows + (shape.planar ? channel : position))
        .from(shape.planar ? position : channel);
  }

  int64_t blocks() const { return shape.samples * plan.chunks * plan.channel_blocks; }
};

// The part of the batch that a block works on.
struct ChannelBlock {
  uint32_t sample, chunk, channel_block;
  uint32_t first_position;
  uint32_t positions;  // from there to the end of its last tile

  DITFUSE_HOST_DEVICE ChannelBlock(const ChannelPass& pass, uint32_t number) {
    const uint32_t rest = number / pass.plan.channel_blocks;
    channel_block = number - rest * pass.plan.channel_blocks;
    sample = rest / pass.plan.chunks;
    chunk = rest - sample * pass.plan.chunks;
    first_position = static_cast<uint32_t>(chunk * pass.plan.tile_positions);
    const int64_t left = pass.shape.positions - first_position;
    const bool reaches_end = pass.plan.interleaved || left < pass.plan.tile_positions;
    positions = static_cast<uint32_t>(reaches_end ? left : pass.plan.tile_positions);
  }
};

// How many positions each chunk of a pass has.
struct ChunkSizes {
  int64_t tile;
  int64_t dealt;  // to every chunk, in the complete rounds
  int64_t left;   // for the last round

  static ChunkSizes of(const ChannelPass& pass) {
    const int64_t tile = pass.plan.tile_positions, round = tile * pass.plan.chunks;
    return {tile, pass.shape.positions / round * tile, pass.shape.positions % round};
  }

  DITFUSE_HOST_DEVICE int64_t operator[](uint32_t chunk) const {
    const int64_t last = left - chunk * tile;
    return dealt + (last < 0 ? 0 : last < tile ? last : tile);
  }
};

// The results of a reduction. Those of consecutive channels follow each other in memory.
struct ChannelPartials {
  struct alignas(8) Entry : Pair<float> {};

  Entry* entries;
  uint32_t chunks;
  Divisor by_chunks;

  DITFUSE_HOST_DEVICE Entry* of(int64_t channel) const { return entries + channel * chunks; }
};

}  // namespace ditfuse
