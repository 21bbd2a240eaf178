// out = f(a), or f(a) * b, and their gradients, as programs for the elementwise engine. The
// arithmetic is float32, and each result is rounded once.
#pragma once

#include <string>

#include "common/constant.h"
#include "common/stream.h"
#include "ops/stages.h"

namespace ditfuse {

struct Activation {
  int64_t rows;
  int64_t width;
  ActivationKind kind;  // kSilu only together with b
  Operand a, b, out;

  DType dtype() const { return a.dtype; }
  bool packable(int count) const { return ditfuse::packable(count, width, {&a, &b, &out}); }
};

template <bool kGated>
struct ActivationProgram : Activation {
  static std::string name() { return kGated ? "gated_activation" : "activation"; }

  struct Row {
    Span a, b, out;
  };

  template <class Tile>
  DITFUSE_HOST_DEVICE Row prepare(const Tile&, uint32_t r) const {
    return {a.row(r), kGated ? b.row(r) : Span{}, out.row(r)};
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, const Row& row) const {
    typename Tile::Values values;
    activate<kGated>(tile, kind, tile.load(row.a), row.b, values);
    run_stages(tile, values, Store{row.out});
  }
};

// grad_a = grad * b * f'(a) is written to `out`, and grad_b = grad * f(a). Either may be absent.
struct ActivationBackward : Activation {
  Operand grad, grad_b;

  bool packable(int count) const {
    return ditfuse::packable(count, width, {&a, &b, &out, &grad, &grad_b});
  }
};

template <bool kGated>
struct ActivationBackwardProgram : ActivationBackward {
  static std::string name() { return ActivationProgram<kGated>::name() + "_backward"; }

  template <class Tile>
  DITFUSE_HOST_DEVICE uint32_t prepare(const Tile&, uint32_t row) const {
    return row;
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, uint32_t row) const {
    const auto x = tile.load(a.row(row));
    const auto g = tile.load(grad.row(row));
    const auto factors = kGated ? tile.load(b.row(row)) : g;
    with_activation<kGated>(kind, [&](auto function) {
      typename Tile::Values for_a, for_b;
      tile.each([&](int i) {
        for_a[i] = function.derivative(x[i]) * (kGated ? g[i] * factors[i] : g[i]);
        if (kGated) for_b[i] = function.value(x[i]) * g[i];
      });
      if (out.present()) tile.store(out.row(row), for_a);
      if (kGated && grad_b.present()) tile.store(grad_b.row(row), for_b);
    });
  }
};

void run_cpu(const Activation& op);
void run_cpu(const ActivationBackward& op);
void run_cuda(const Activation& op, const Stream& stream);
void run_cuda(const ActivationBackward& op, const Stream& stream);

}  // namespace ditfuse
