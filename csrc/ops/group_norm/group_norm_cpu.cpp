#include "engines/channel/engine_cpu.h"
#include "ops/avx2_cpu.h"
#include "ops/group_norm/planes_cpu.h"

namespace ditfuse {
namespace {

template <class Program>
void reduce(const Program& program) {
  if (try_avx2<Program>(program)) return;
  if (program.pass.shape.planar) return reduce_planes(program);
  run_channel_reduction(program);
}

template <class Program>
void map(const Program& program) {
  if (!try_avx2<Program>(program)) run_channel_map(program);
}

}  // namespace

void run_cpu(const ChannelMoments& op) { reduce(op); }

void run_cpu(const GroupStatistics& op) { run_combiner(op); }

void run_cpu(const GroupNormOutput& op) {
  with_constant(op.silu, [&](auto silu) { map(GroupNormOutputProgram<silu>{op, {}}); });
}

void run_cpu(const ChannelGradientSums& op) {
  with_constant(op.silu, [&](auto silu) { reduce(ChannelGradientSumsProgram<silu>{op}); });
}

void run_cpu(const GroupGradientMeans& op) { run_combiner(op); }

void run_cpu(const ChannelParameterGradients& op) { run_combiner(op); }

void run_cpu(const GroupNormInputGradient& op) {
  with_constant(op.silu, [&](auto silu) { map(GroupNormInputGradientProgram<silu>{op}); });
}

}  // namespace ditfuse
