#ifdef __x86_64__
#include "ops/avx2_cpu.h"

#include "common/lane_tile_cpu.h"
#include "ops/activation/activation.h"
#include "ops/lane_activations_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

template <class Function>
[[gnu::flatten]] void forward(const Activation& op, uint32_t row, int64_t begin, int64_t end) {
  const DenseRow a = dense_row(op.a, row), b = dense_row(op.b, row), out = dense_row(op.out, row);
  each_tile(begin, end, [&](const auto& tile) {
    const Lanes values = value(Function{}, tile.load(a));
    tile.store(out, b.present() ? values * tile.load(b) : values);
  });
}

template <class Function, bool kGated>
[[gnu::flatten]] void backward(const ActivationBackward& op, uint32_t row, int64_t begin,
                               int64_t end) {
  const DenseRow a = dense_row(op.a, row), b = dense_row(op.b, row), grad = dense_row(op.grad, row);
  const DenseRow grad_a = dense_row(op.out, row), grad_b = dense_row(op.grad_b, row);
  each_tile(begin, end, [&](const auto& tile) {
    const Lanes x = tile.load(a);
    const Lanes slopes = derivative(Function{}, x);
    if constexpr (kGated) {
      const Lanes values = value(Function{}, x);
      const Lanes g = tile.load(grad);
      if (grad_a.present()) tile.store(grad_a, slopes * (g * tile.load(b)));
      if (grad_b.present()) tile.store(grad_b, values * g);
    } else if (grad_a.present()) {
      tile.store(grad_a, slopes * tile.load(grad));
    }
  });
}

}  // namespace

bool run(const Activation& op) {
  if (!are_dense(op.a, op.b, op.out)) return false;
  with_activation<true>(op.kind, [&](auto function) {
    each_run(op.rows, op.width, [&](auto... run) { forward<decltype(function)>(op, run...); });
  });
  return true;
}

bool run(const ActivationBackward& op) {
  if (!are_dense(op.a, op.b, op.out, op.grad, op.grad_b)) return false;
  with_constant(op.b.present(), [&](auto gated) {
    constexpr bool kGated = gated;
    with_activation<kGated>(op.kind, [&](auto function) {
      each_run(op.rows, op.width,
               [&](auto... run) { backward<decltype(function), kGated>(op, run...); });
    });
  });
  return true;
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
