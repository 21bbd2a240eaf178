#ifdef __x86_64__
#include "ops/rope/avx2_cpu.h"

#include "ops/avx2_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

NormStats find_stats(const Rope& rope, const RopeSide& side, const DenseHeads& x, int begin,
                     int end) {
  if (rope.norm == Rope::Norm::kNone) return {0.0f, 1.0f};
  const auto sum = [&](auto&& fold) {
    double total = 0.0;
    for (int head = begin; head < end; ++head) {
      total += sum_row(rope.head_size, [&](const auto& tile, const Lanes& partial) {
        return fold(tile.load(x[head]), partial);
      });
    }
    return static_cast<float>(total);
  };
  float mean = 0.0f;
  if (rope.norm == Rope::Norm::kLayer) {
    mean = side.constants.mean(
        sum([&](const Lanes& values, const Lanes& partial) { return partial + values; }));
  }
  const float squares = sum(
      [&](const Lanes& values, const Lanes& partial) { return add_square(values, mean, partial); });
  return {mean, side.constants.rstd(squares)};
}

[[gnu::flatten]] void rotate_token(const Rope& rope, const RopeSide& side, uint32_t token) {
  const DenseHeads x = DenseHeads::of(side.x, token), out = DenseHeads::of(side.out, token);
  const DenseHeads weight = DenseHeads::of(side.weight, 0), bias = DenseHeads::of(side.bias, 0);
  const PairLayout layout = PairLayout::of(rope);
  Rotation rotation(rope);
  // A statistic takes long to arrive, so those of several heads are found before any is used.
  constexpr int kBatch = 8;
  NormStats batch[kBatch] = {};
  for (int head = 0; head < side.heads; ++head) {
    if (head % kBatch == 0 && (head == 0 || !side.across_heads)) {
      const int count = side.across_heads ? 1 : std::min(kBatch, side.heads - head);
      const int heads_each = side.across_heads ? side.heads : 1;
      for (int i = 0; i < count; ++i)
        batch[i] = find_stats(rope, side, x, head + i, head + i + heads_each);
    }
    const NormStats stats = batch[side.across_heads ? 0 : head % kBatch];
    rotation.move_to(token, head);
    each_tile(0, layout.count, [&](const auto& tile) {
      Pair<Lanes> y = layout.load(tile, x[head]);
      y = {normalize(stats, y.first), normalize(stats, y.second)};
      if (weight.first.present()) {
        const Pair<Lanes> factors = layout.load(tile, weight[head]);
        y = {y.first * factors.first, y.second * factors.second};
      }
      if (bias.first.present()) {
        const Pair<Lanes> terms = layout.load(tile, bias[head]);
        y = {y.first + terms.first, y.second + terms.second};
      }
      layout.store(tile, out[head], rotation(tile, y));
    });
    each_tile(rope.rotary_size, rope.head_size, [&](const auto& tile) {
      const Lanes n = normalize(stats, tile.load(x[head]));
      tile.store(out[head], affine(tile, n, weight[head], bias[head]));
    });
  }
}

}  // namespace

bool run(const Rope& rope) {
  if (!is_dense(rope, rope.sides[0]) || !is_dense(rope, rope.sides[1])) return false;
  for (const RopeSide& side : rope.sides) {
    if (side.rows() == 0) continue;
    const int64_t width = int64_t{rope.head_size} * side.heads;
    parallel_ranges(side.tokens, width, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token)
        rotate_token(rope, side, static_cast<uint32_t>(token));
    });
  }
  return true;
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
