// out = rms_norm(x + input_bias) * weight + bias, then SiLU if asked, as a program for the row
// engine. A row is the channels of one position. The arithmetic is float32, rounded once.
#pragma once

#include <string>

#include "common/stream.h"
#include "ops/stages.h"

namespace ditfuse {

struct ChannelRmsNorm {
  struct Row {
    uint32_t number;
    Span x, out;
  };

  int64_t rows;
  int width;
  NormConstants constants;
  bool silu;
  Operand x, input_bias, weight, bias, out;

  static std::string name() { return "channel_rmsnorm"; }
  static constexpr int max_registers(int vectors) { return 24 * vectors; }
  DType dtype() const { return x.dtype; }
  bool packable(int count) const {
    return ditfuse::packable(count, width, {&x, &out}, {&input_bias, &weight, &bias});
  }
  DITFUSE_HOST_DEVICE Row locate(uint32_t r) const { return {r, x.row(r), out.row(r)}; }

  DITFUSE_NO_EXEC_CHECK
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input(F&& f) const {
    f(x);
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.load(row.x);
    tile.each([&](int i) { h[i] = xs[i]; });
    run_stages(tile, h, Add<ParameterRow>{{input_bias, row.number}});
  }

  template <class Group, class Sweep>
  DITFUSE_HOST_DEVICE void epilogue(Group& group, const Row& row, Sweep&& sweep) const {
    const NormStats stats = compute_norm_stats(group, constants, /*centered=*/false, sweep);
    sweep([&](const auto& tile, auto& h) {
      run_stages(tile, h, Normalize{stats},
                 Affine<ParameterRow>{{weight, row.number}, {bias, row.number}});
      if (silu) run_stages(tile, h, Activate<true>{ActivationKind::kSilu});
      run_stages(tile, h, Store{row.out});
    });
  }
};

void run_cpu(const ChannelRmsNorm& norm);
void run_cuda(const ChannelRmsNorm& norm, const Stream& stream);

}  // namespace ditfuse
