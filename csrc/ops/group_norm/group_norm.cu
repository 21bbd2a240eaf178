#include "engines/channel/combine.cuh"
#include "engines/channel/engine.cuh"
#include "ops/group_norm/backward.h"
#include "ops/group_norm/whole_groups.cuh"

namespace ditfuse {

void run_cuda(const ChannelMoments& op, const Stream& stream) {
  launch_channel_reduction(op, stream);
}

void run_cuda(const GroupStatistics& op, const Stream& stream) { launch_combiner(op, stream); }

void run_cuda(const GroupNormOutput& op, const Stream& stream) {
  with_constant(op.silu, [&](auto silu) {
    launch_channel_map(GroupNormOutputProgram<silu>{op, {}}, stream);
  });
}

void run_cuda(const WholeGroups& op, const Stream& stream) {
  with_constant(op.silu,
                [&](auto silu) { launch_whole_groups(WholeGroupsProgram<silu>{op, {}}, stream); });
}

void run_cuda(const ChannelGradientSums& op, const Stream& stream) {
  with_constant(op.silu, [&](auto silu) {
    launch_channel_reduction(ChannelGradientSumsProgram<silu>{op}, stream);
  });
}

void run_cuda(const GroupGradientMeans& op, const Stream& stream) { launch_combiner(op, stream); }

void run_cuda(const ChannelParameterGradients& op, const Stream& stream) {
  launch_combiner(op, stream);
}

void run_cuda(const GroupNormInputGradient& op, const Stream& stream) {
  with_constant(op.silu, [&](auto silu) {
    launch_channel_map(GroupNormInputGradientProgram<silu>{op}, stream);
  });
}

}  // namespace ditfuse
