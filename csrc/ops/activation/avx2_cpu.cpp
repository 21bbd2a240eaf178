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

bool is_exact_gelu_of_float32(const Activation& op) {
  return op.kind == ActivationKind::kGeluExact && op.a.dtype == DType::kFloat32;
}

// Float32 has no table, and the exact GELU's two polynomials are too long a chain of steps for the
// processor to overlap one tile with the next. The first therefore gets a loop of its own. This
// calls kernel(values, slopes, row, begin, end) for each batch of columns.
template <class Kernel>
[[gnu::flatten]] void exact_gelu(const Activation& op, Kernel kernel, uint32_t row, int64_t first,
                                 int64_t last) {
  alignas(64) float exponents[kShortTile];
  const DenseRow a = dense_row(op.a, row);
  for (int64_t begin = first; begin < last; begin += kShortTile) {
    const int64_t end = std::min<int64_t>(begin + kShortTile, last);
    const auto exponents_of = [&](const auto& tile) { return exponents + (tile.begin - begin); };
    each_tile(begin, end, [&](const auto& tile) {
      store_lanes(exponents_of(tile), tail_exponent(tile.load(a)));
    });
    const auto values = [&](const auto& tile, const DenseRow& x) {
      return value(GeluExact{}, tile.load(x), load_lanes(exponents_of(tile)));
    };
    const auto slopes = [&](const auto& tile, const DenseRow& x) {
      return derivative(GeluExact{}, tile.load(x), load_lanes(exponents_of(tile)));
    };
    kernel(values, slopes, row, begin, end);
  }
}

}  // namespace

bool run(const Activation& op) {
  if (!are_dense(op.a, op.b, op.out)) return false;
  if (is_exact_gelu_of_float32(op)) {
    const auto kernel = [&](auto f, auto, auto... batch) { forward(op, f, batch...); };
    each_run(op.rows, op.width, [&](auto... run) { exact_gelu(op, kernel, run...); });
    return true;
  }
  with_activation<true>(op.kind, [&](auto function) {
    const Tabulated<Value<decltype(function)>> f(op.a.dtype);
    each_run(op.rows, op.width, [&](auto... run) { forward(op, f, run...); });
  });
  return true;
}

bool run(const ActivationBackward& op) {
  if (!are_dense(op.a, op.b, op.out, op.grad, op.grad_b)) return false;
  if (is_exact_gelu_of_float32(op)) {
    const auto kernel = [&](auto... arguments) { backward(op, arguments...); };
    each_run(op.rows, op.width, [&](auto... run) { exact_gelu(op, kernel, run...); });
    return true;
  }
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
