// The backward of group_norm. The forward saves no statistics, so its first two launches run again
// before these.
//
// With n the normalised input and u the gradient with respect to y = n * weight + bias, a channel's
// sums of u and of u * n are the gradients of its bias and weight. Multiplied by the weights and
// averaged over a group, they are also the two means that NormGradStats needs.
#pragma once

#include "ops/group_norm/group_norm.h"

namespace ditfuse {

// `inputs` holds x and the incoming gradient, and `k` starts with the fields of a ChannelAffine.
// Returns n and u.
template <bool kSilu, class Coefficients>
DITFUSE_HOST_DEVICE Pair<float> normalized_and_gradient(const Coefficients& k,
                                                        const Floats<2>& inputs) {
  const float n = NormStats{k[0], k[1]}.normalize(inputs[0]);
  return {n, kSilu ? inputs[1] * Silu::derivative(fmaf(n, k[2], k[3])) : inputs[1]};
}

struct ChannelGradientSums {
  ChannelPass pass;
  ChannelPartials partials;
  const ChannelAffine* affines;
  bool silu;
};

template <bool kSilu>
struct ChannelGradientSumsProgram : ChannelGradientSums {
  static constexpr int kInputs = 2;
  static constexpr int kBlocksPerSm = 2;
  using Coefficients = Floats<4>;

  static std::string name() { return GroupNormOutputProgram<kSilu>::name() + "_backward_sums"; }

  DITFUSE_HOST_DEVICE Coefficients coefficients(int64_t channel) const {
    const ChannelAffine affine = affines[channel];
    return {{affine.center, affine.rstd, affine.weight, affine.bias}};
  }

  template <int kCount>
  static DITFUSE_HOST_DEVICE void add(Pair<float>& sums, int, const Coefficients& k,
                                      const Floats<2> (&inputs)[kCount]) {
    Pair<float> batch{0.0f, 0.0f};
    DITFUSE_UNROLL_ON_CPU_TOO
    for (int i = 0; i < kCount; ++i) {
      const auto [n, u] = normalized_and_gradient<kSilu>(k, inputs[i]);
      batch = {batch.first + u, fmaf(u, n, batch.second)};
    }
    sums = {sums.first + batch.first, sums.second + batch.second};
  }

  static DITFUSE_HOST_DEVICE Pair<float> merge(Pair<float> a, int, Pair<float> b, int) {
    return {a.first + b.first, a.second + b.second};
  }
};

// Writes each group's two means once for each of its channels.
struct GroupGradientMeans : Groups {
  ChannelPartials sums;
  ChannelPartials::Entry* means;

  static std::string name() { return "group_norm_backward_means"; }
  DITFUSE_HOST_DEVICE uint32_t partials_per_item() const { return group_size * sums.chunks; }

  template <class Group>
  DITFUSE_HOST_DEVICE void operator()(uint32_t item, const Group& group) const {
    const auto* const partials = sums.of(first_channel(item));
    Pair<double> total{0, 0};
    group.each(partials_per_item(), [&](uint32_t i) {
      const double factor = read(weight, item, sums.by_chunks.divide(i), 1.0f);
      total.first += factor * partials[i].first;
      total.second += factor * partials[i].second;
    });
    total = group.sum(total);
    const Pair<float> mean{static_cast<float>(total.first * inverse_count),
                           static_cast<float>(total.second * inverse_count)};
    group.each(group_size,
               [&](uint32_t channel) { means[first_channel(item) + channel] = {mean}; });
  }
};

// The gradients of the weight and the bias, either of which may be absent. They are contiguous and
// of one shape, and an item is one element of each.
struct ChannelParameterGradients {
  int64_t channels;
  int64_t rows;      // of the parameters: 1, or one for each sample
  uint32_t samples;  // that share a row
  ChannelPartials sums;
  Span weight, bias;

  static std::string name() { return "group_norm_backward_parameters"; }
  int64_t items() const { return rows * channels; }
  DITFUSE_HOST_DEVICE uint32_t partials_per_item() const { return samples * sums.chunks; }

  template <class Group>
  DITFUSE_HOST_DEVICE void operator()(uint32_t item, const Group& group) const {
    Pair<double> total{0, 0};
    group.each(partials_per_item(), [&](uint32_t i) {
      const auto partial = sums.of(item + i / sums.chunks * channels)[i % sums.chunks];
      total.first += partial.first;
      total.second += partial.second;
    });
    total = group.sum(total);
    const auto store = [&](const Span& to, double value) {
      if (to.data) store_float(to.from(item).data, to.dtype, static_cast<float>(value));
    };
    group.each(1, [&](uint32_t) {
      store(bias, total.first);
      store(weight, total.second);
    });
  }
};

struct GroupNormInputGradient {
  ChannelPass pass;
  const ChannelAffine* affines;
  const ChannelPartials::Entry* means;
  bool silu;
};

template <bool kSilu>
struct GroupNormInputGradientProgram : GroupNormInputGradient {
  static constexpr int kInputs = 2;
  static constexpr int kBlocksPerSm = 2;
  using Coefficients = Floats<6>;

  static std::string name() { return GroupNormOutputProgram<kSilu>::name() + "_backward"; }

  DITFUSE_HOST_DEVICE Coefficients coefficients(int64_t channel) const {
    const ChannelAffine affine = affines[channel];
    const auto mean = means[channel];
    return {{affine.center, affine.rstd, affine.weight, affine.bias, mean.first, mean.second}};
  }

  DITFUSE_HOST_DEVICE float operator()(const Coefficients& k, const Floats<2>& inputs) const {
    const auto [n, u] = normalized_and_gradient<kSilu>(k, inputs);
    return NormGradStats{{k[0], k[1]}, k[4], k[5]}.input_gradient(n, u * k[2]);
  }
};

void run_cpu(const ChannelGradientSums& op);
void run_cpu(const GroupGradientMeans& op);
void run_cpu(const ChannelParameterGradients& op);
void run_cpu(const GroupNormInputGradient& op);
void run_cuda(const ChannelGradientSums& op, const Stream& stream);
void run_cuda(const GroupGradientMeans& op, const Stream& stream);
void run_cuda(const ChannelParameterGradients& op, const Stream& stream);
void run_cuda(const GroupNormInputGradient& op, const Stream& stream);

}  // namespace ditfuse
