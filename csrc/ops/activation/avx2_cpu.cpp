#ifdef __x86_64__
#include "ops/avx2_cpu.h"

#include "ops/activation/activation.h"
#include "ops/activation/table_cpu.h"
#include "ops/lane_activations_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

template <class Function>
struct Value {
  Lanes operator()(const Lanes& x) const { return value(Function{}, x); }
};

template <class Function>
struct Derivative {
  Lanes operator()(const Lanes& x) const { return derivative(Function{}, x); }
};

template <class Values>
[[gnu::flatten]] void forward(const Activation& op, Values f, uint32_t row, int64_t begin,
                              int64_t end) {
  const DenseRow a = dense_row(op.a, row), b = dense_row(op.b, row), out = dense_row(op.out, row);
  each_tile(begin, end, [&](const auto& tile) {
    const Lanes values = f(tile, a);
    tile.store(out, b.present() ? values * tile.load(b) : values);
  });
}

// Every input is read before the first store, which may overwrite one.
template <class Values, class Slopes>
[[gnu::flatten]] void backward(const ActivationBackward& op, Values f, Slopes slope, uint32_t row,
                               int64_t begin, int64_t end) {
  const DenseRow a = dense_row(op.a, row), b = dense_row(op.b, row), grad = dense_row(op.grad, row);
  const DenseRow grad_a = dense_row(op.out, row), grad_b = dense_row(op.grad_b, row);
  each_tile(begin, end, [&](const auto& tile) {
    const Lanes slopes = slope(tile, a), g = tile.load(grad);
    const Lanes for_a = slopes * (b.present() ? g * tile.load(b) : g);
    if (grad_b.present()) tile.store(grad_b, f(tile, a) * g);
    if (grad_a.present()) tile.store(grad_a, for_a);
  });
}

}  // namespace

bool run(const Activation& op) {
  if (!are_dense(op.a, op.b, op.out)) return false;
  with_activation<true>(op.kind, [&](auto function) {
    const Tabulated<Value<decltype(function)>> f(op.a.dtype);
    each_run(op.rows, op.width, [&](auto... run) { forward(op, f, run...); });
  });
  return true;
}

bool run(const ActivationBackward& op) {
  if (!are_dense(op.a, op.b, op.out, op.grad, op.grad_b)) return false;
  with_activation<true>(op.kind, [&](auto function) {
    const Tabulated<Value<decltype(function)>> f(op.a.dtype);
    const Tabulated<Derivative<decltype(function)>> slope(op.a.dtype);
    each_run(op.rows, op.width, [&](auto... run) { backward(op, f, slope, run...); });
  });
  return true;
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
