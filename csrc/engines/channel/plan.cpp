#include "engines/channel/plan.h"

#include <algorithm>

#include "common/divisor.h"

namespace ditfuse {
namespace {

// A step is one load of a thread. With fewer steps, writing and merging the partial results would
// cost too much beside reading the input. With more, a running mean in float32 would drift.
constexpr int64_t kMinSteps = 2 * kChannelUnroll;
constexpr int64_t kMaxSteps = 128;

// A map leaves no partial results, so it can have many short blocks, whose last wave costs little.
constexpr int64_t kMaxMapSteps = 16;

// Enough to fill the largest cards with a single sample, and few enough to run in one wave there.
constexpr int64_t kBlocksPerSample = 512;

// Leaves a block at least four threads along the positions, which share the channels' coefficients.
constexpr int64_t kMaxChannelThreads = 64;

// Threads that read one plane should together cover a cache line.
constexpr int64_t kMinPlaneThreads = 8;

}  // namespace

ChannelPlan plan_channels(const ChannelShape& shape, int lanes, bool reduces) {
  const int64_t columns = shape.planar ? shape.channels : shape.channels / lanes;
  const int64_t steps = shape.planar ? shape.positions / lanes : shape.positions;
  int64_t across = 0, along = 0;
  if (shape.planar) {
    along = std::clamp<int64_t>(ceil_div(steps, kMinSteps), std::min(steps, kMinPlaneThreads),
                                kChannelBlockThreads);
    across = std::min(kChannelBlockThreads / along, columns);
  } else {
    across = ceil_div(columns, ceil_div(columns, kMaxChannelThreads));
    along = std::min(kChannelBlockThreads / across, steps);
  }
  const int64_t channel_blocks = ceil_div(columns, across);
  const int64_t wanted_chunks = std::max<int64_t>(kBlocksPerSample / channel_blocks, 1);
  const int64_t batches = ceil_div(steps, wanted_chunks * along * kChannelUnroll);
  const int64_t most_steps = reduces ? kMaxSteps : kMaxMapSteps;
  const int64_t chunk_steps = along * std::clamp(batches * kChannelUnroll, kMinSteps, most_steps);
  return {lanes,
          static_cast<int>(across),
          static_cast<int>(along),
          static_cast<uint32_t>(channel_blocks),
          static_cast<uint32_t>(ceil_div(steps, chunk_steps)),
          chunk_steps * (shape.planar ? lanes : 1)};
}

ChannelPlan plan_channels_cpu(const ChannelShape& shape) {
  const int64_t chunk_positions = kMaxSteps * (shape.planar ? kChannelCpuLanes : 1);
  const int64_t blocks = shape.planar ? shape.channels : ceil_div(shape.channels, kChannelCpuLanes);
  return {kChannelCpuLanes,
          1,
          1,
          static_cast<uint32_t>(blocks),
          static_cast<uint32_t>(ceil_div(shape.positions, chunk_positions)),
          chunk_positions};
}

}  // namespace ditfuse
