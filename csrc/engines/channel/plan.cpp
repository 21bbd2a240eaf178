#include "engines/channel/plan.h"

#include <algorithm>

#include "common/divisor.h"
#include "common/long_floats.h"

namespace ditfuse {
namespace {

// A step is one load of a thread. With fewer steps, a block's setup costs too much beside reading
// the input. With more, a running mean in float32 would drift.
constexpr int64_t kUsualSteps = 2 * kChannelUnroll;
constexpr int64_t kMaxSteps = 128;

// A map leaves no partial results, so it can have many short blocks, whose last wave costs little.
constexpr int64_t kMaxMapSteps = 16;

// Enough to fill the largest cards with a single sample, and few enough to run in one wave there.
// A sample of a UNet's size gets half as many for a reduction, because it usually comes in pairs.
constexpr int64_t kBlocksPerSample = 512;
constexpr int64_t kLargeSampleElements = 1 << 24;

// A reduction leaves a partial result for each channel of each block, so its blocks are one cache
// line wide. A map is a little faster with two.
int64_t max_channel_threads(int64_t columns, int lanes, bool reduces) {
  return lanes == 1 ? 64 : !reduces && columns % 16 == 0 ? 16 : 8;
}

// Threads that read one plane should together cover a cache line.
constexpr int64_t kMinPlaneThreads = 8;

}  // namespace

ChannelPlan plan_channels(const ChannelShape& shape, int lanes, bool reduces) {
  const int64_t columns = shape.planar ? shape.channels : shape.channels / lanes;
  const int64_t steps = shape.planar ? shape.positions / lanes : shape.positions;
  int64_t across = 0, along = 0;
  if (shape.planar) {
    along = std::clamp<int64_t>(ceil_div(steps, kUsualSteps), std::min(steps, kMinPlaneThreads),
                                kChannelBlockThreads);
    across = std::min(kChannelBlockThreads / along, columns);
  } else {
    across = ceil_div(columns, ceil_div(columns, max_channel_threads(columns, lanes, reduces)));
    along = std::min(kChannelBlockThreads / across, steps);
  }
  const int64_t channel_blocks = ceil_div(columns, across);
  const bool is_small = shape.channels * shape.positions < kLargeSampleElements;
  const int64_t wanted_blocks = reduces && is_small ? kBlocksPerSample / 2 : kBlocksPerSample;
  const int64_t wanted_chunks = std::max<int64_t>(wanted_blocks / channel_blocks, 1);
  const int64_t batches = ceil_div(steps, wanted_chunks * along * kChannelUnroll);
  const int64_t chunk_steps =
      along * (reduces ? std::min(batches * kChannelUnroll, kMaxSteps)
                       : std::clamp(batches * kChannelUnroll, kUsualSteps, kMaxMapSteps));
  // Interleaved chunks pass through memory together, and so leave its end in L2 for the map.
  const bool interleaved = reduces;
  return {lanes,
          static_cast<int>(across),
          static_cast<int>(along),
          static_cast<uint32_t>(channel_blocks),
          static_cast<uint32_t>(ceil_div(steps, chunk_steps)),
          (interleaved ? along : chunk_steps) * (shape.planar ? lanes : 1),
          interleaved};
}

std::optional<ChannelPlan> plan_whole_groups(const ChannelShape& shape, int64_t group_size,
                                             int lanes, int element_size) {
  // With more steps, or with less than a sector of each position, three launches are faster.
  constexpr int64_t kMaxWholeGroupSteps = 16, kSectorBytes = 32;
  if (group_size > kMaxWholeGroupSize) return std::nullopt;
  if (!shape.planar && group_size * element_size < kSectorBytes) return std::nullopt;
  if (!shape.planar && group_size % lanes != 0) lanes = 1;
  const int64_t across = shape.planar ? group_size : group_size / lanes;
  const int64_t steps = shape.planar ? shape.positions / lanes : shape.positions;
  int64_t along = 1;
  while (along < steps && 2 * along * across <= kMaxWholeGroupThreads) along *= 2;
  // A thread waits for each of two or three steps in turn, but only once for four.
  if (along < steps && steps <= along * kChannelUnroll / 2) along /= 2;
  if (steps > along * kMaxWholeGroupSteps) return std::nullopt;
  return ChannelPlan{lanes,
                     static_cast<int>(across),
                     static_cast<int>(along),
                     static_cast<uint32_t>(shape.channels / group_size),
                     1,
                     shape.positions,
                     false};
}

ChannelPlan plan_channels_cpu(const ChannelShape& shape) {
  const int64_t chunk_positions = kMaxSteps * (shape.planar ? kChannelCpuLanes : 1);
  const int64_t blocks = shape.planar ? shape.channels : ceil_div(shape.channels, kChannelCpuLanes);
  return {kChannelCpuLanes,
          1,
          1,
          static_cast<uint32_t>(blocks),
          static_cast<uint32_t>(ceil_div(shape.positions, chunk_positions)),
          chunk_positions,
          false};
}

std::optional<ChannelPlan> plan_whole_groups_cpu(const ChannelShape& shape, int64_t group_size) {
  // From this size on the three launches are faster, because they take every stage in one loop.
  constexpr int64_t kLargePlane = 256;
  if (!shape.planar || shape.positions >= kLargePlane || group_size > kMaxWholeGroupSize ||
      group_size * shape.positions > LongFloats::kSize)
    return std::nullopt;
  return ChannelPlan{
      1, 1, 1, static_cast<uint32_t>(shape.channels / group_size), 1, shape.positions, false};
}

}  // namespace ditfuse
