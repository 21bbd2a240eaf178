// The thread layout of the channel engine. The number of samples plays no part: the layout fixes
// the order of a reduction, and a sample must give the same bits in any batch.
#pragma once

#include <cstdint>

namespace ditfuse {

// A batch of images or videos. A position is one pixel of one frame.
struct ChannelShape {
  int64_t samples;
  int64_t channels;
  int64_t positions;
  bool planar;  // whether positions are innermost in memory, as in NCHW; otherwise channels are
};

inline constexpr int kChannelBlockThreads = 256;
inline constexpr int kChannelUnroll = 4;  // loads that a thread issues before it waits for one
inline constexpr int kChannelCpuLanes = 128;

// A block works on some of a sample's channels, over one chunk of its positions.
struct ChannelPlan {
  int lanes;             // elements that a thread loads at once, which are consecutive in memory
  int channel_threads;   // of a block; each has channels of its own
  int position_threads;  // of a block; these share their channels
  uint32_t channel_blocks;
  uint32_t chunks;
  int64_t chunk_positions;  // in every chunk but the last
};

ChannelPlan plan_channels(const ChannelShape& shape, int lanes, bool reduces);
ChannelPlan plan_channels_cpu(const ChannelShape& shape);

}  // namespace ditfuse
