// group_norm of small contiguous planes on the CPU. A whole group is kept as one row of floats, so
// that the sums and the SiLU run over long vectors, and only the parameters go plane by plane.
#include "ops/group_norm/planes_cpu.h"

namespace ditfuse {
namespace {

template <bool kSilu>
struct WholeGroupsProgram {
  static std::string name() { return GroupNormElement<kSilu>::name() + "/whole_groups"; }
};

class WholeGroup {
 public:
  WholeGroup(const WholeGroups& op, uint32_t item)
      : op_(op),
        sample_(item / op.groups),
        first_channel_(item % op.groups * op.group_size),
        positions_(static_cast<int>(op.shape.positions)),
        count_(positions_ * op.group_size),
        tile_(0, count_) {}

  void run() {
    each_run(op_.pass.inputs[0],
             [](const Span& span, float* values, int count) { load_floats(span, values, count); });
    if (op_.input_bias.present()) {
      const ShortFloats biases = read(op_.input_bias, 0.0f);
      each_plane(
          [&](uint32_t channel) { return [bias = biases[channel]](float x) { return x + bias; }; });
    }
    const NormStats stats = find_stats();
    const ShortFloats weights = read(op_.weight, 1.0f), biases = read(op_.bias, 0.0f);
    each_plane([&](uint32_t channel) {
      using Element = GroupNormElement<false>;
      return [k = Element::coefficients_of(
                  {stats.mean, stats.rstd, weights[channel], biases[channel]})](float x) {
        return Element{}(k, {{x}});
      };
    });
    if (op_.silu) tile_.each([&](int i) { values_[i] = Silu::value(values_[i]); });
    each_run(op_.pass.output,
             [](const Span& span, float* values, int count) { store_floats(values, span, count); });
  }

 private:
  NormStats find_stats() const {
    const auto sum = [&](auto&& fold) {
      return tile_.reduce(Sum{}, [&](int i, float partial) { return fold(values_[i], partial); });
    };
    const auto estimate =
        static_cast<float>(sum([](float x, float partial) { return partial + x; }) / count_);
    const Pair<double> sums{
        sum([&](float x, float partial) { return partial + (x - estimate); }),
        sum([&](float x, float partial) { return add_square(x, estimate, partial); })};
    const Pair<float> moments = corrected_moments(estimate, sums, count_);
    return {moments.first, op_.constants.rstd(moments.second < 0 ? 0 : moments.second)};
  }

  ShortFloats read(const Operand& parameter, float if_absent) const {
    const CpuTile<kShortTile> channels(0, op_.group_size);
    if (parameter.present()) return channels.load(parameter.row(sample_).from(first_channel_));
    ShortFloats values;
    values.count = op_.group_size;
    channels.each([&](int i) { values[i] = if_absent; });
    return values;
  }

  // Replaces each value x of a channel by function_of(channel)(x).
  template <class F>
  void each_plane(F&& function_of) {
    for (uint32_t channel = 0; channel < op_.group_size; ++channel) {
      const auto f = function_of(channel);
      float* const plane = values_.data() + channel * positions_;
      for (int i = 0; i < positions_; ++i) plane[i] = f(plane[i]);
    }
  }

  // Calls f(span, values, count) for the whole group if its planes follow each other in memory, and
  // otherwise for each plane.
  template <class F>
  void each_run(const Operand& operand, F&& f) {
    const bool adjacent = operand.row_stride == positions_ * operand.column_stride;
    const int length = adjacent ? count_ : positions_;
    for (int done = 0, plane = 0; done < count_; done += length, ++plane)
      f(op_.pass.at(operand, sample_, first_channel_ + plane, 0), values_.data() + done, length);
  }

  const WholeGroups& op_;
  uint32_t sample_, first_channel_;
  int positions_, count_;
  CpuTile<kLongTile> tile_;
  LongFloats values_;
};

}  // namespace

void run_cpu(const WholeGroups& op) {
  with_constant(op.silu, [](auto silu) { cpu_variant<WholeGroupsProgram<silu>>.count_launch(); });
  parallel_for(op.items(), op.shape.positions * op.group_size,
               [&](int64_t item) { WholeGroup(op, static_cast<uint32_t>(item)).run(); });
}

}  // namespace ditfuse
