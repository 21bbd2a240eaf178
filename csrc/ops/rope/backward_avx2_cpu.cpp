#ifdef __x86_64__
#include "engines/backward/engine_cpu.h"
#include "engines/backward/lane_sink_cpu.h"
#include "ops/avx2_cpu.h"
#include "ops/rope/avx2_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

// The floats that a head's parts take in a KeptRow, where each starts a tile.
struct KeptHead {
  int64_t pairs, unrotated;

  static KeptHead of(const RopeSettings& rope) {
    return {padded(rope.rotary_size / 2), padded(rope.head_size - rope.rotary_size)};
  }

  int64_t size() const { return 2 * pairs + unrotated; }
};

// x is the norm's input, g the gradient with respect to the rotation's input, and u the one with
// respect to the normalised value. They are kept part by part, as the general program sums them.
[[gnu::flatten]] void backward(const RopeBackward& op, const Sink& sink, uint32_t row, int,
                               uint32_t) {
  const RopeSide& side = op.side;
  const uint32_t token = side.across_heads ? row : row / side.heads;
  const int begin = side.across_heads ? 0 : static_cast<int>(row - token * side.heads);
  const int heads = side.across_heads ? side.heads : 1;
  const DenseHeads inputs = DenseHeads::of(side.x, token), grad = DenseHeads::of(op.grad, token);
  const DenseHeads weight = DenseHeads::of(side.weight, 0), out = DenseHeads::of(side.out, token);
  const PairLayout layout = PairLayout::of(op);
  const KeptHead kept = KeptHead::of(op);
  const int unrotated = op.head_size - op.rotary_size;
  LongFloats buffers[3];
  const KeptRow x(buffers[0]), g(buffers[1]), u(buffers[2]);
  const auto start = [&](int h, int part) { return h * kept.size() + part * kept.pairs; };
  const auto rest = [&](const DenseRow& head) {
    return head.present() ? head.from(op.rotary_size) : head;
  };

  Rotation rotation(op);
  for (int h = 0; h < heads; ++h) {
    const int head = begin + h;
    const auto keep = [&](const KeptRow& to, const auto& tile, const Pair<Lanes>& pairs) {
      to.from(start(h, 0)).keep(tile, pairs.first);
      to.from(start(h, 1)).keep(tile, pairs.second);
    };
    rotation.move_to(token, head);
    each_tile(0, layout.count, [&](const auto& tile) {
      keep(x, tile, layout.load(tile, inputs[head]));
      Pair<Lanes> values = rotation(tile, layout.load(tile, grad[head]));
      keep(g, tile, values);
      if (weight.first.present()) {
        const Pair<Lanes> factors = layout.load(tile, weight[head]);
        values = {values.first * factors.first, values.second * factors.second};
      }
      keep(u, tile, values);
    });
    each_tile(0, unrotated, [&](const auto& tile) {
      const Lanes values = tile.load(rest(grad[head]));
      x.from(start(h, 2)).keep(tile, tile.load(rest(inputs[head])));
      g.from(start(h, 2)).keep(tile, values);
      u.from(start(h, 2)).keep(tile, affine(tile, values, rest(weight[head]), {}));
    });
  }

  const auto sum = [&](auto&& fold) {
    double total = 0.0;
    for (int h = 0; h < heads; ++h) {
      for (int part = 0; part < 3; ++part) {
        total +=
            sum_row(part < 2 ? layout.count : unrotated, [&](const auto& tile, const Lanes& p) {
              return fold(x.from(start(h, part))[tile], u.from(start(h, part))[tile], p);
            });
      }
    }
    return static_cast<float>(total);
  };
  using In = const Lanes&;
  const NormConstants& constants = side.constants;
  float mean = 0.0f, mean_u = 0.0f;
  if (op.norm == RopeSettings::Norm::kLayer) {
    mean = constants.mean(sum([&](In xs, In, In partial) { return partial + xs; }));
    mean_u = constants.mean(sum([&](In, In us, In partial) { return partial + us; }));
  }
  const float rstd =
      constants.rstd(sum([&](In xs, In, In partial) { return add_square(xs, mean, partial); }));
  const float sum_ux =
      sum([&](In xs, In us, In partial) { return fma(xs - broadcast(mean), us, partial); });
  const NormGradStats stats{{mean, rstd}, mean_u, sum_ux * rstd * constants.inverse_count};

  const auto sums_of = [&](Slot slot) {
    const int64_t stride = sink.wants(slot) ? op.head_size * int64_t{sizeof(float)} : 0;
    return DenseHeads{{SlotRow::of(sink, slot, row).sums.data, DType::kFloat32}, stride};
  };
  const DenseHeads weight_sums = sums_of(kWeightSlot), bias_sums = sums_of(kBiasSlot);
  for (int h = 0; h < heads; ++h) {
    // write(row, value) stores value(part) in a tile's channels of a head, or with `adds` adds it.
    const auto finish = [&](const auto& tile, auto&& write) {
      const auto read = [&](const KeptRow& from, int part) {
        return from.from(start(h, part))[tile];
      };
      const auto n = [&](int part) { return normalize(stats.forward, read(x, part)); };
      write(weight_sums[h], true, [&](int part) { return read(g, part) * n(part); });
      write(bias_sums[h], true, [&](int part) { return read(g, part); });
      write(out[begin + h], false,
            [&](int part) { return input_gradient(stats, n(part), read(u, part)); });
    };
    each_tile(0, layout.count, [&](const auto& tile) {
      finish(tile, [&](const DenseRow& to, bool adds, auto&& value) {
        if (!to.present()) return;
        if (!adds) return layout.store(tile, to, {value(0), value(1)});
        const Pair<Lanes> old = layout.load(tile, to);
        layout.store(tile, to, {old.first + value(0), old.second + value(1)});
      });
    });
    each_tile(0, unrotated, [&](const auto& tile) {
      finish(tile, [&](const DenseRow& to, bool adds, auto&& value) {
        if (to.present()) tile.store(rest(to), adds ? tile.load(rest(to)) + value(2) : value(2));
      });
    });
  }
}

}  // namespace

bool run(const RopeBackward& op, const PlannedPass& pass) {
  if (!is_dense(op, op.side) || !are_dense(op.grad.tokens)) return false;
  const int64_t heads = op.side.across_heads ? op.side.heads : 1;
  if (heads * KeptHead::of(op).size() > KeptRow::kMaxWidth) return false;
  run_backward_rows(op, pass, backward);
  return true;
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
