// out = group_norm(x + input_bias) * weight + bias, then SiLU if asked, as programs for the channel
// engine. The three launches find each channel's moments chunk by chunk, combine them into every
// channel's coefficients, and apply those. Small groups take one launch instead.
#pragma once

#include <string>

#include "common/constant.h"
#include "common/stream.h"
#include "engines/channel/engine.h"
#include "ops/activation_math.h"
#include "ops/norm_math.h"

#ifdef __CUDACC__
#include "common/prefetch.cuh"
#endif

namespace ditfuse {

// The mean, and the sum of squared differences from it. They are updated as in Welford's method,
// because E[x²] - mean² loses precision when the mean is large.
struct ChannelMoments {
  static constexpr int kInputs = 1;
  static constexpr int kBlocksPerSm = 4;
  using Coefficients = Floats<1>;  // unused, but an array cannot be empty

  ChannelPass pass;
  ChannelPartials partials;

  static std::string name() { return "group_norm_moments"; }

  DITFUSE_HOST_DEVICE Coefficients coefficients(int64_t) const { return {}; }

  template <int kCount>
  static DITFUSE_HOST_DEVICE void add(Pair<float>& moments, int count, const Coefficients&,
                                      const Floats<1> (&inputs)[kCount]) {
    const float center = bit_cast<float>(select_bits(count == 0, bit_cast<uint32_t>(inputs[0][0]),
                                                     bit_cast<uint32_t>(moments.first)));
    float sum = 0.0f, squares = 0.0f;
    DITFUSE_UNROLL_ON_CPU_TOO
    for (int k = 0; k < kCount; ++k) {
      const float difference = inputs[k][0] - center;
      sum += difference;
      squares = fmaf(difference, difference, squares);
    }
    const float change = sum * reciprocal(static_cast<float>(count + kCount));
    moments = {center + change, moments.second + fmaf(-sum, change, squares)};
  }

  static DITFUSE_HOST_DEVICE Pair<float> merge(Pair<float> a, int count_a, Pair<float> b,
                                               int count_b) {
    const float difference = b.first - a.first;
    const float share =
        static_cast<float>(count_b) * reciprocal(static_cast<float>(count_a + count_b));
    const float change = difference * share;
    return {a.first + change,
            fmaf(difference * static_cast<float>(count_a), change, a.second + b.second)};
  }
};

// For one channel of one sample, y = (x - center) * rstd * weight + bias.
struct alignas(16) ChannelAffine {
  float center, rstd, weight, bias;
};

// The groups of a batch, and the parameters. A parameter's rows are the samples.
struct Groups {
  ChannelShape shape;
  uint32_t groups;       // of one sample
  uint32_t group_size;   // in channels
  double inverse_count;  // of a group's elements
  Operand input_bias, weight, bias;

  int64_t items() const { return shape.samples * groups; }

  // Where a parameter has its value for one channel of the item's group.
  DITFUSE_HOST_DEVICE const char* locate(const Operand& parameter, uint32_t item,
                                         uint32_t channel) const {
    return parameter.row(item / groups).from(item % groups * group_size + channel).data;
  }

  DITFUSE_HOST_DEVICE float read(const Operand& parameter, uint32_t item, uint32_t channel,
                                 float if_absent) const {
    if (!parameter.present()) return if_absent;
    return load_float(locate(parameter, item, channel), parameter.dtype);
  }

  // A parameter is read only after a reduction, and would then come all the way from DRAM.
  DITFUSE_HOST_DEVICE void prefetch([[maybe_unused]] const Operand& parameter,
                                    [[maybe_unused]] uint32_t item,
                                    [[maybe_unused]] uint32_t channel) const {
#ifdef __CUDA_ARCH__
    if (parameter.present()) prefetch_line_l2(locate(parameter, item, channel));
#endif
  }

  DITFUSE_HOST_DEVICE int64_t first_channel(uint32_t item) const {
    return int64_t{item} * group_size;
  }
};

// The input bias moves a channel's mean and leaves its spread alone, so only this step reads it.
struct GroupStatistics : Groups {
  ChannelPartials moments;
  ChunkSizes chunk_sizes;
  double eps;
  ChannelAffine* affines;

  static std::string name() { return "group_norm_statistics"; }
  DITFUSE_HOST_DEVICE uint32_t partials_per_item() const { return group_size * moments.chunks; }

  template <class Group>
  DITFUSE_HOST_DEVICE void operator()(uint32_t item, const Group& group) const {
    group.each(group_size, [&](uint32_t channel) {
      prefetch(weight, item, channel);
      prefetch(bias, item, channel);
    });
    const auto* const partials = moments.of(first_channel(item));
    const auto mean_of = [&](uint32_t i) {
      return double{partials[i].first} + read(input_bias, item, moments.by_chunks.divide(i), 0.0f);
    };
    // The sums are taken about one of the means, so a constant group has a variance of exactly 0.
    const double origin = mean_of(0);
    Pair<double> sums{0, 0};
    group.each(partials_per_item(), [&](uint32_t i) {
      const uint32_t chunk = i - moments.by_chunks.divide(i) * moments.chunks;
      const auto count = static_cast<double>(chunk_sizes[chunk]);
      const double difference = mean_of(i) - origin;
      sums.first += count * difference;
      sums.second += count * difference * difference + partials[i].second;
    });
    sums = group.sum(sums);
    const double offset = sums.first * inverse_count;
    const double variance = sums.second * inverse_count - offset * offset;
    const auto rstd = static_cast<float>(1.0 / sqrt((variance < 0 ? 0 : variance) + eps));
    group.each(group_size, [&](uint32_t channel) {
      const double center = origin + offset - read(input_bias, item, channel, 0.0f);
      affines[first_channel(item) + channel] = {static_cast<float>(center), rstd,
                                                read(weight, item, channel, 1.0f),
                                                read(bias, item, channel, 0.0f)};
    });
  }
};

struct GroupNormOutput {
  ChannelPass pass;
  const ChannelAffine* affines;
  bool silu;
};

template <bool kSilu>
struct GroupNormElement {
  static constexpr int kInputs = 1;
  using Coefficients = Floats<3>;

  static std::string name() { return kSilu ? "group_norm+silu" : "group_norm"; }

  static DITFUSE_HOST_DEVICE Coefficients coefficients_of(ChannelAffine affine) {
    return {{affine.center, affine.rstd * affine.weight, affine.bias}};
  }

  // The center is subtracted first. Folded into the bias, a large one would cancel.
  DITFUSE_HOST_DEVICE float operator()(const Coefficients& k, const Floats<1>& x) const {
    const float y = fmaf(x[0] - k[0], k[1], k[2]);
    return kSilu ? Silu::value(y) : y;
  }
};

template <bool kSilu>
struct GroupNormOutputProgram : GroupNormOutput, GroupNormElement<kSilu> {
  static constexpr int kBlocksPerSm = 3;

  DITFUSE_HOST_DEVICE Floats<3> coefficients(int64_t channel) const {
    return this->coefficients_of(affines[channel]);
  }
};

// All three steps at once; see whole_groups.cuh and whole_groups_cpu.cpp. The pass has a plan from
// plan_whole_groups or plan_whole_groups_cpu.
struct WholeGroups : Groups {
  ChannelPass pass;
  NormConstants constants;
  bool silu;
};

void run_cpu(const ChannelMoments& op);
void run_cpu(const GroupStatistics& op);
void run_cpu(const GroupNormOutput& op);
void run_cpu(const WholeGroups& op);
void run_cuda(const ChannelMoments& op, const Stream& stream);
void run_cuda(const GroupStatistics& op, const Stream& stream);
void run_cuda(const GroupNormOutput& op, const Stream& stream);
void run_cuda(const WholeGroups& op, const Stream& stream);

}  // namespace ditfuse
