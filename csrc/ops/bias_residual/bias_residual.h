// out = (x + bias + residual) * scale, which ends a convolutional residual block, as a program for
// the elementwise engine. A row is the channels of one position. The result is rounded once.
#pragma once

#include <string>

#include "common/stream.h"
#include "ops/stages.h"

namespace ditfuse {

struct BiasResidual {
  struct Row {
    uint32_t number;
    Span x, residual, out;
  };

  int64_t rows;
  int64_t width;
  float scale;
  Operand x, bias, residual, out;

  static std::string name() { return "bias_residual"; }
  DType dtype() const { return x.dtype; }
  bool packable(int count) const {
    return ditfuse::packable(count, width, {&x, &residual, &out}, {&bias});
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE Row prepare(const Tile&, uint32_t r) const {
    return {r, x.row(r), residual.row(r), out.row(r)};
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, const Row& row) const {
    const auto xs = tile.load(row.x);
    typename Tile::Values values;
    const auto add_bias = [&] {
      tile.each([&](int i) { values[i] = xs[i]; });
      run_stages(tile, values, Add<ParameterRow>{{bias, row.number}});
    };
    if (residual.present()) {
      const auto residuals = tile.load(row.residual);  // before the bias, so that all loads overlap
      add_bias();
      tile.each([&](int i) { values[i] += residuals[i]; });
    } else {
      add_bias();
    }
    tile.each([&](int i) { values[i] *= scale; });
    run_stages(tile, values, Store{row.out});
  }
};

void run_cpu(const BiasResidual& op);
void run_cuda(const BiasResidual& op, const Stream& stream);

}  // namespace ditfuse
