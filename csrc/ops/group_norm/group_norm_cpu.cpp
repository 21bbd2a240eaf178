#include "engines/channel/engine_cpu.h"
#include "ops/group_norm/backward.h"

namespace ditfuse {

void run_cpu(const ChannelMoments& op) { run_channel_reduction(op); }

void run_cpu(const GroupStatistics& op) { run_combiner(op); }

void run_cpu(const GroupNormOutput& op) {
  with_constant(op.silu, [&](auto silu) { run_channel_map(GroupNormOutputProgram<silu>{op, {}}); });
}

void run_cpu(const ChannelGradientSums& op) {
  with_constant(op.silu,
                [&](auto silu) { run_channel_reduction(ChannelGradientSumsProgram<silu>{op}); });
}

void run_cpu(const GroupGradientMeans& op) { run_combiner(op); }

void run_cpu(const ChannelParameterGradients& op) { run_combiner(op); }

void run_cpu(const GroupNormInputGradient& op) {
  with_constant(op.silu,
                [&](auto silu) { run_channel_map(GroupNormInputGradientProgram<silu>{op}); });
}

}  // namespace ditfuse
