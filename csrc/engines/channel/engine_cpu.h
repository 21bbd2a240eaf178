// The channel engine on the CPU, where a block is a single thread with many lanes. The interfaces
// are described in engine.h.
#pragma once

#include <algorithm>

#include "common/cpu.h"
#include "common/tile_cpu.h"
#include "common/variant.h"
#include "engines/channel/engine.h"

namespace ditfuse {

// Every quantity has an array of its own across the lanes, so that loops over the lanes vectorise.
template <class Program>
class CpuChannelBlock {
 public:
  static constexpr int kLanes = kChannelCpuLanes;
  using Coefficients = typename Program::Coefficients;
  using Inputs = Floats<Program::kInputs>;

  const ChannelBlock block;
  int lanes;       // in a whole step
  int steps;       // whole ones
  int last_lanes;  // in the short step that may end a plane

  CpuChannelBlock(const Program& program, int64_t number)
      : block(program.pass, static_cast<uint32_t>(number)), pass_(program.pass) {
    const bool planar = pass_.shape.planar;
    channel_ = block.channel_block * (planar ? 1 : kLanes);
    const int64_t available = planar ? block.positions : pass_.shape.channels - channel_;
    lanes = static_cast<int>(std::min<int64_t>(available, kLanes));
    steps = planar ? block.positions / lanes : block.positions;
    last_lanes = planar ? block.positions % lanes : 0;
    const int sharing = planar ? lanes : 1;
    for (int lane = 0; lane < lanes; lane += sharing) {
      const Coefficients own = program.coefficients(channel(lane));
      for (int i = 0; i < kCoefficients; ++i) std::fill_n(coefficients_[i] + lane, sharing, own[i]);
    }
  }

  int64_t channel(int lane) const {
    return block.sample * pass_.shape.channels + channel_ + (pass_.shape.planar ? 0 : lane);
  }

  Span at(const Operand& operand, int step) const {
    const uint32_t position = block.first_position + step * (pass_.shape.planar ? lanes : 1);
    return pass_.at(operand, block.sample, channel_, position);
  }

  void load(int slot, int step, int count) {
    for (int i = 0; i < Program::kInputs; ++i) {
      load_floats(at(pass_.inputs[i], step), inputs_[slot][i], count);
      // The processor does not foresee the gaps between the steps of a channels-last input.
      if (!pass_.shape.planar && step + kPrefetchSteps < steps) {
        const Span later = at(pass_.inputs[i], step + kPrefetchSteps);
        for (int64_t byte = 0; byte < count * later.stride; byte += 64)
          __builtin_prefetch(later.data + byte);
      }
    }
  }

  Inputs inputs(int slot, int lane) const { return across<Inputs>(inputs_[slot], lane); }
  Coefficients coefficients(int lane) const { return across<Coefficients>(coefficients_, lane); }

 private:
  static constexpr int kPrefetchSteps = 8;
  static constexpr int kCoefficients = sizeof(Coefficients) / sizeof(float);

  template <class Values, int kCount>
  static Values across(const float (&arrays)[kCount][kLanes], int lane) {
    Values values;
    DITFUSE_UNROLL_ON_CPU_TOO
    for (int i = 0; i < kCount; ++i) values[i] = arrays[i][lane];
    return values;
  }

  const ChannelPass& pass_;
  uint32_t channel_;
  alignas(64) float coefficients_[kCoefficients][kLanes];
  alignas(64) float inputs_[kChannelUnroll][Program::kInputs][kLanes];
};

template <class Program, class F>
void each_channel_block(const Program& program, F&& f) {
  cpu_variant<Program>.count_launch();
  const ChannelShape& shape = program.pass.shape;
  const int64_t blocks = program.pass.blocks();
  const int64_t elements = ceil_div(shape.samples * shape.channels * shape.positions, blocks);
  parallel_for(blocks, elements, [&](int64_t number) {
    CpuChannelBlock<Program> block(program, number);
    f(block);
  });
}

template <class Program>
void run_channel_map(const Program& program) {
  each_channel_block(program, [&](auto& block) {
    for (int step = 0; step < block.steps + (block.last_lanes > 0); ++step) {
      const int count = step < block.steps ? block.lanes : block.last_lanes;
      alignas(64) float results[kChannelCpuLanes];
      block.load(0, step, count);
      for (int lane = 0; lane < count; ++lane)
        results[lane] = program(block.coefficients(lane), block.inputs(0, lane));
      store_floats(results, block.at(program.pass.output, step), count);
    }
  });
}

template <class Program>
class CpuChannelReduction {
 public:
  template <int kCount>
  void add(const Program& program, CpuChannelBlock<Program>& block, int first_step, int lanes) {
    for (int k = 0; k < kCount; ++k) block.load(k, first_step + k, lanes);
    for (int lane = 0; lane < lanes; ++lane) {
      Floats<Program::kInputs> inputs[kCount];
      DITFUSE_UNROLL_ON_CPU_TOO
      for (int k = 0; k < kCount; ++k) inputs[k] = block.inputs(k, lane);
      Pair<float> partial = get(lane);
      program.add(partial, first_step, block.coefficients(lane), inputs);
      set(lane, partial);
    }
  }

  Pair<float> get(int lane) const { return {firsts_[lane], seconds_[lane]}; }

 private:
  void set(int lane, Pair<float> partial) {
    firsts_[lane] = partial.first;
    seconds_[lane] = partial.second;
  }

  alignas(64) float firsts_[kChannelCpuLanes] = {};
  alignas(64) float seconds_[kChannelCpuLanes] = {};
};

// For channels-last inputs, where each lane is a channel.
template <class Program>
void run_channel_reduction(const Program& program) {
  each_channel_block(program, [&](auto& block) {
    CpuChannelReduction<Program> reduction;
    int step = 0;
    for (; step + kChannelUnroll <= block.steps; step += kChannelUnroll)
      reduction.template add<kChannelUnroll>(program, block, step, block.lanes);
    for (; step < block.steps; ++step) reduction.template add<1>(program, block, step, block.lanes);
    for (int lane = 0; lane < block.lanes; ++lane)
      program.partials.of(block.channel(lane))[block.block.chunk] = {reduction.get(lane)};
  });
}

struct CpuCombinerGroup {
  template <class F>
  void each(uint32_t count, F&& f) const {
    for (uint32_t i = 0; i < count; ++i) f(i);
  }

  Pair<double> sum(Pair<double> value) const { return value; }
};

template <class Combiner>
void run_combiner(const Combiner& combiner) {
  cpu_variant<Combiner>.count_launch();
  parallel_for(combiner.items(), combiner.partials_per_item(),
               [&](int64_t item) { combiner(static_cast<uint32_t>(item), CpuCombinerGroup{}); });
}

}  // namespace ditfuse
