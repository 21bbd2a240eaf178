// The thread layout of the channel engine. The number of samples plays no part: the layout fixes
// the order of a reduction, and a sample must give the same bits in any batch.
#pragma once

#include <cstdint>
#include <optional>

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
inline constexpr int kMaxWholeGroupThreads = 768;  // which leaves each 80 registers
inline constexpr int kMaxWholeGroupSize = 256;     // in channels

// A block works on some of a sample's channels, over one chunk of its positions. The positions
// are cut into tiles, which are dealt to the chunks in turn.
struct ChannelPlan {
  int lanes;             // elements that a thread loads at once, which are consecutive in memory
  int channel_threads;   // of a block; each has channels of its own
  int position_threads;  // of a block; these share their channels
  uint32_t channel_blocks;
  uint32_t chunks;
  int64_t tile_positions;
  bool interleaved;  // whether a tile is one step of a block; otherwise it is a whole chunk
};

ChannelPlan plan_channels(const ChannelShape& shape, int lanes, bool reduces);
// One block for each group of channels, if the groups are small enough for that to be faster.
std::optional<ChannelPlan> plan_whole_groups(const ChannelShape& shape, int64_t group_size,
                                             int lanes, int element_size);
ChannelPlan plan_channels_cpu(const ChannelShape& shape);
std::optional<ChannelPlan> plan_whole_groups_cpu(const ChannelShape& shape, int64_t group_size);

}  // namespace ditfuse
