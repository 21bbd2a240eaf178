// The channel engine on CUDA. The interfaces are described in engine.h.
#pragma once

#include <string>

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/registers.h"
#include "engines/channel/engine.h"

namespace ditfuse {

// The elements that a thread moves in one step: a 16-byte vector, or one element of any dtype.
template <class T>
struct VectorLanes {
  static constexpr int kCount = kVectorBytes / sizeof(T);

  Pack<T, kCount> values;

  static std::string name() { return std::string(info(kDTypeOf<T>).name) + "/1x16B"; }

  DITFUSE_DEVICE void load(const Span& span) { values.template load<Caching::kDefault>(span.data); }
  static DITFUSE_DEVICE void store(const Span& span, const float* from) {
    Pack<T, kCount>::of(from).store(span.data);
  }
};

struct SingleLane {
  static constexpr int kCount = 1;

  Floats<1> values;

  static std::string name() { return "strided"; }

  DITFUSE_DEVICE void load(const Span& span) { values[0] = load_float(span.data, span.dtype); }
  static DITFUSE_DEVICE void store(const Span& span, const float* from) {
    store_float(span.data, span.dtype, from[0]);
  }
};

// One thread's channels and steps. place.x runs along the axis that is innermost in memory.
template <class Program, class Lanes>
class ChannelThread {
 public:
  static constexpr int kLanes = Lanes::kCount;
  using Step = Lanes[Program::kInputs];

  const ChannelBlock block;
  const int rank;  // among the threads that share these channels
  int steps = 0;
  typename Program::Coefficients coefficients[kLanes];

  DITFUSE_DEVICE ChannelThread(const ChannelPass& pass, uint32_t block_number, uint2 place)
      : block(pass, block_number), rank(pass.shape.planar ? place.x : place.y), pass_(pass) {
    const bool planar = pass.shape.planar;
    const uint32_t column =
        block.channel_block * pass.plan.channel_threads + (planar ? place.y : place.x);
    const uint32_t step_positions = planar ? kLanes : 1;
    channel_ = planar ? column : column * kLanes;
    first_position_ = block.first_position + rank * step_positions;
    pitch_ = pass.plan.position_threads * step_positions;
    if (pass.plan.interleaved) pitch_ *= pass.plan.chunks;
    if (channel_ < pass.shape.channels)
      steps = (block.positions + pitch_ - 1 - rank * step_positions) / pitch_;
  }

  // Leaves the thread with one of `parts` shares of its steps.
  DITFUSE_DEVICE void keep_share(int part, int parts) {
    const int share = (steps + parts - 1) / parts;
    first_position_ += part * share * pitch_;
    steps = max(min(share, steps - part * share), 0);
  }

  DITFUSE_DEVICE int64_t channel(int lane) const {
    return block.sample * pass_.shape.channels + channel_ + (pass_.shape.planar ? 0 : lane);
  }

  DITFUSE_DEVICE Span at(const Operand& operand, int step) const {
    return pass_.at(operand, block.sample, channel_, first_position_ + step * pitch_);
  }

  DITFUSE_DEVICE void load_coefficients(const Program& program) {
    if (steps == 0) return;
    DITFUSE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      coefficients[lane] = program.coefficients(channel(lane));
  }

  template <int kCount>
  DITFUSE_DEVICE void load(int first_step, Step (&loaded)[kCount]) const {
    DITFUSE_UNROLL
    for (int k = 0; k < kCount; ++k) {
      DITFUSE_UNROLL
      for (int i = 0; i < Program::kInputs; ++i)
        loaded[k][i].load(at(pass_.inputs[i], first_step + k));
    }
  }

  static DITFUSE_DEVICE Floats<Program::kInputs> inputs(const Step& step, int lane) {
    Floats<Program::kInputs> values;
    DITFUSE_UNROLL
    for (int i = 0; i < Program::kInputs; ++i) values[i] = step[i].values[lane];
    return values;
  }

 private:
  const ChannelPass& pass_;
  uint32_t channel_, first_position_, pitch_;
};

template <int kCount, class Program, class Lanes>
DITFUSE_DEVICE void map_steps(const Program& program, const ChannelThread<Program, Lanes>& thread,
                              int first_step) {
  typename ChannelThread<Program, Lanes>::Step loaded[kCount];
  thread.load(first_step, loaded);
  DITFUSE_UNROLL
  for (int k = 0; k < kCount; ++k) {
    float results[Lanes::kCount];
    DITFUSE_UNROLL
    for (int lane = 0; lane < Lanes::kCount; ++lane)
      results[lane] = program(thread.coefficients[lane], thread.inputs(loaded[k], lane));
    Lanes::store(thread.at(program.pass.output, first_step + k), results);
  }
}

template <int kUnroll = kChannelUnroll, class Program, class Lanes>
DITFUSE_DEVICE void map_all_steps(const Program& program,
                                  const ChannelThread<Program, Lanes>& thread) {
  int left = thread.steps;
  DITFUSE_DO_NOT_UNROLL
  for (; left >= kUnroll; left -= kUnroll) map_steps<kUnroll>(program, thread, left - kUnroll);
  DITFUSE_DO_NOT_UNROLL
  for (; left > 0; --left) map_steps<1>(program, thread, left - 1);
}

// A map follows a reduction of the same input. It takes the blocks and the steps from last to
// first, so that it starts with what that reduction left in L2.
template <class Program, class Lanes>
__global__ void __launch_bounds__(kChannelBlockThreads, Program::kBlocksPerSm)
    channel_map_kernel(Overlap overlap, const __grid_constant__ Program program) {
  ChannelThread<Program, Lanes> thread(program.pass, gridDim.x - 1 - blockIdx.x,
                                       {threadIdx.x, threadIdx.y});
  wait_for_previous_kernel(overlap);
  thread.load_coefficients(program);
  // The launch bounds leave no spare registers, so a kernel that would need some loads less at
  // once.
  map_all_steps<(kSpareRegisters > 0 ? kChannelUnroll / 2 : kChannelUnroll)>(program, thread);
}

template <int kCount, class Program, class Lanes>
DITFUSE_DEVICE void reduce_steps(const ChannelThread<Program, Lanes>& thread, int first_step,
                                 Pair<float> (&partials)[Lanes::kCount]) {
  typename ChannelThread<Program, Lanes>::Step loaded[kCount];
  thread.load(first_step, loaded);
  DITFUSE_UNROLL
  for (int lane = 0; lane < Lanes::kCount; ++lane) {
    Floats<Program::kInputs> inputs[kCount];
    DITFUSE_UNROLL
    for (int k = 0; k < kCount; ++k) inputs[k] = thread.inputs(loaded[k], lane);
    Program::add(partials[lane], first_step, thread.coefficients[lane], inputs);
  }
}

template <class Program, class Lanes>
DITFUSE_DEVICE void reduce_all_steps(const ChannelThread<Program, Lanes>& thread,
                                     Pair<float> (&partials)[Lanes::kCount]) {
  int done = 0;
  DITFUSE_DO_NOT_UNROLL
  for (; done + kChannelUnroll <= thread.steps; done += kChannelUnroll)
    reduce_steps<kChannelUnroll>(thread, done, partials);
  DITFUSE_DO_NOT_UNROLL
  for (; done < thread.steps; ++done) reduce_steps<1>(thread, done, partials);
}

// Merges the partial results of the threads that share channels, in a fixed tree, and writes them.
// A thread writes its slot only once, so each level needs only one barrier.
template <class Program, class Thread, int kLanes>
DITFUSE_DEVICE void merge_and_write(const Program& program, const Thread& thread,
                                    Pair<float> (&partials)[kLanes], int count) {
  __shared__ ChannelPartials::Entry slots[kLanes][kChannelBlockThreads];
  __shared__ int counts[kChannelBlockThreads];
  const ChannelPass& pass = program.pass;
  const int rank = thread.rank;
  const int threads = pass.plan.position_threads;
  const int own = threadIdx.y * blockDim.x + threadIdx.x;
  int distance = 1;
  while (distance < threads) distance *= 2;
  for (distance /= 2; distance > 0; distance /= 2) {
    if (rank >= distance && rank < 2 * distance) {
      counts[own] = count;
      DITFUSE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) slots[lane][own] = {partials[lane]};
    }
    __syncthreads();
    const int other = own + distance * (pass.shape.planar ? 1 : blockDim.x);
    if (rank < distance && rank + distance < threads && counts[other] > 0) {
      DITFUSE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        partials[lane] = Program::merge(partials[lane], count, slots[lane][other], counts[other]);
      count += counts[other];
    }
  }
  if (rank != 0 || count == 0) return;
  DITFUSE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane)
    program.partials.of(thread.channel(lane))[thread.block.chunk] = {partials[lane]};
}

template <class Program, class Lanes>
__global__ void __launch_bounds__(kChannelBlockThreads, Program::kBlocksPerSm)
    channel_reduce_kernel(Overlap overlap, const __grid_constant__ Program program) {
  constexpr int kLanes = Lanes::kCount;
  ChannelThread<Program, Lanes> thread(program.pass, blockIdx.x, {threadIdx.x, threadIdx.y});
  wait_for_previous_kernel(overlap);
  thread.load_coefficients(program);
  Pair<float> partials[kLanes] = {};
  reduce_all_steps(thread, partials);
  const int count = thread.steps;
  if (!program.pass.shape.planar) return merge_and_write(program, thread, partials, count);
  // All the lanes belong to one channel.
  Pair<float> merged[1] = {partials[0]};
  DITFUSE_UNROLL
  for (int lane = 1; lane < kLanes; ++lane)
    if (count > 0) merged[0] = Program::merge(merged[0], lane * count, partials[lane], count);
  merge_and_write(program, thread, merged, count * kLanes);
}

// Calls f with the lanes that the pass was planned for.
template <template <class> class Vector = VectorLanes, class F>
void with_lanes(const ChannelPass& pass, F&& f) {
  if (pass.plan.lanes == 1) return f(SingleLane{});
  with_float_type(pass.inputs[0].dtype, [&](auto type) { f(Vector<decltype(type)>{}); });
}

// `kernel_for(lanes)` returns the kernel for that type of lanes.
template <class Program, class KernelFor>
void launch_channel_kernel(const Program& program, const Stream& stream, KernelFor kernel_for) {
  const ChannelPass& pass = program.pass;
  const int across = pass.plan.channel_threads, along = pass.plan.position_threads;
  with_lanes(pass, [&](auto lanes) {
    launch(cuda_variant<Program, decltype(lanes)>, kernel_for(lanes), pass.blocks(),
           pass.shape.planar ? dim3(along, across) : dim3(across, along), stream, program);
  });
}

template <class Program>
void launch_channel_map(const Program& program, const Stream& stream) {
  launch_channel_kernel(program, stream,
                        [](auto lanes) { return channel_map_kernel<Program, decltype(lanes)>; });
}

template <class Program>
void launch_channel_reduction(const Program& program, const Stream& stream) {
  launch_channel_kernel(program, stream,
                        [](auto lanes) { return channel_reduce_kernel<Program, decltype(lanes)>; });
}

}  // namespace ditfuse
