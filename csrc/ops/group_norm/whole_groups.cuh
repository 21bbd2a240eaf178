// group_norm in one launch, for groups so small that one block can take each. The block reads its
// group twice, and finds it in L1 the second time. Where that would leave SMs idle, several blocks
// find the same statistics, and each writes a share of the result.
#pragma once

#include "common/reduce.cuh"
#include "engines/channel/engine.cuh"
#include "ops/group_norm/group_norm.h"

namespace ditfuse {

template <bool kSilu>
struct WholeGroupsProgram : WholeGroups, GroupNormElement<kSilu> {
  static std::string name() { return GroupNormElement<kSilu>::name() + "/whole_groups"; }
};

// The lanes fix the order of the sums, which must not depend on `out`. So these vectors are chosen
// for the input alone, and are stored element by element where `out` requires it.
template <class T>
struct InputVectorLanes : VectorLanes<T> {
  static DITFUSE_DEVICE void store(const Span& span, const float* from) {
    if (span.stride == sizeof(T) && reinterpret_cast<uintptr_t>(span.data) % kVectorBytes == 0)
      return VectorLanes<T>::store(span, from);
    DITFUSE_UNROLL
    for (int lane = 0; lane < VectorLanes<T>::kCount; ++lane)
      *reinterpret_cast<T*>(span.from(lane).data) = from_float<T>(from[lane]);
  }
};

template <bool kSilu, class Lanes>
__global__ void __launch_bounds__(kMaxWholeGroupThreads)
    whole_groups_kernel(Overlap overlap, uint32_t sharers,
                        const __grid_constant__ WholeGroupsProgram<kSilu> op) {
  constexpr int kLanes = Lanes::kCount;
  enum { kInputBias, kWeight, kBias, kParameters };
  __shared__ float parameters[kParameters][kMaxWholeGroupSize];
  const ChannelPass& pass = op.pass;
  const bool planar = pass.shape.planar;
  const uint32_t item = blockIdx.x / sharers;
  // The block is one-dimensional and made of whole warps, as RowReducer needs.
  const uint32_t inner = planar ? pass.plan.position_threads : pass.plan.channel_threads;
  const uint2 place{threadIdx.x % inner, threadIdx.x / inner};
  const bool is_spare = threadIdx.x >= pass.plan.position_threads * pass.plan.channel_threads;
  const uint32_t first_channel = is_spare ? 0 : planar ? place.y : place.x * kLanes;
  const auto own = [&](int kind, int lane) {
    return parameters[kind][first_channel + (planar ? 0 : lane)];
  };
  // A thread takes one value of one parameter, so that the three are loaded side by side.
  const auto each_parameter = [&](auto&& f) {
    for (uint32_t i = threadIdx.x; i < kParameters * op.group_size; i += blockDim.x) {
      const int kind = (i >= op.group_size) + (i >= 2 * op.group_size);
      f(kind == kInputBias ? op.input_bias
        : kind == kWeight  ? op.weight
                           : op.bias,
        kind, i - kind * op.group_size);
    }
  };
  ChannelThread<ChannelMoments, Lanes> reader(pass, item, place);
  if (is_spare) reader.steps = 0;
  wait_for_previous_kernel(overlap);

  each_parameter([&](const Operand& parameter, int, uint32_t channel) {
    op.prefetch(parameter, item, channel);
  });
  Pair<float> moments[kLanes] = {};
  reduce_all_steps<ChannelMoments>(reader, moments);
  each_parameter([&](const Operand& parameter, int kind, uint32_t channel) {
    parameters[kind][channel] = op.read(parameter, item, channel, kind == kWeight ? 1.0f : 0.0f);
  });
  __syncthreads();

  DITFUSE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) moments[lane].first += own(kInputBias, lane);
  const auto count = static_cast<float>(reader.steps);
  RowReducer reducer;
  const auto average = [&](auto&& term) {
    float sum = 0.0f;
    DITFUSE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) sum += term(moments[lane]);
    return reducer.reduce(Sum{}, reader.steps > 0 ? sum : 0.0f) * op.constants.inverse_count;
  };
  // The second sum removes the first one's rounding, so a constant group has a variance of 0.
  float mean = average([&](Pair<float> m) { return count * m.first; });
  mean += average([&](Pair<float> m) { return count * (m.first - mean); });
  const float variance = average(
      [&](Pair<float> m) { return fmaf(count * (m.first - mean), m.first - mean, m.second); });
  const float rstd = rsqrtf(variance + op.constants.eps);

  ChannelThread<WholeGroupsProgram<kSilu>, Lanes> writer(pass, item, place);
  writer.steps = reader.steps;
  writer.keep_share(blockIdx.x % sharers, sharers);
  DITFUSE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    writer.coefficients[lane] = op.coefficients_of(
        {mean - own(kInputBias, lane), rstd, own(kWeight, lane), own(kBias, lane)});
  }
  map_all_steps(op, writer);
}

template <bool kSilu>
void launch_whole_groups(const WholeGroupsProgram<kSilu>& op, const Stream& stream) {
  const ChannelPlan& plan = op.pass.plan;
  const int64_t warps = ceil_div(plan.channel_threads * plan.position_threads, kWarpSize);
  constexpr int64_t kBlocksToFill = 128, kMinShareSteps = 2;
  const int64_t steps = op.shape.positions / (op.shape.planar ? plan.lanes : 1);
  const int64_t shares = steps / (plan.position_threads * kMinShareSteps);
  // In place, one block would overwrite what another has yet to read.
  const bool is_in_place = op.pass.output.data == op.pass.inputs[0].data;
  const auto sharers = static_cast<uint32_t>(
      is_in_place ? 1 : std::max<int64_t>(std::min(kBlocksToFill / op.items(), shares), 1));
  with_lanes<InputVectorLanes>(op.pass, [&](auto lanes) {
    using Lanes = decltype(lanes);
    launch(cuda_variant<WholeGroupsProgram<kSilu>, Lanes>, whole_groups_kernel<kSilu, Lanes>,
           op.items() * sharers, dim3(static_cast<unsigned>(warps * kWarpSize)), stream, sharers,
           op);
  });
}

}  // namespace ditfuse
