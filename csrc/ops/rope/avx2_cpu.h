// How the AVX2 kernels of qk_norm_rope, forward and backward, read, rotate and write pairs.
#pragma once

#include "ops/lane_stages_cpu.h"
#include "ops/rope/rope.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

// The general programs sum a longer head in several tiles, and so in another order.
inline bool is_dense(const RopeSettings& rope, const RopeSide& side) {
  return rope.head_size <= kShortTile &&
         are_dense(side.x.tokens, side.out.tokens, side.weight.tokens, side.bias.tokens);
}

// The heads of one token, which may be absent.
struct DenseHeads {
  DenseRow first;
  int64_t stride;

  static DenseHeads of(const HeadOperand& operand, uint32_t token) {
    return {dense_row(operand.tokens, token), operand.present() ? operand.head_stride : 0};
  }

  DenseRow operator[](int head) const { return {first.data + head * stride, first.dtype}; }
};

// Where a head has the two channels of each pair. A tile's columns are pairs.
struct PairLayout {
  int count;
  bool interleaved;

  static PairLayout of(const RopeSettings& rope) {
    return {rope.rotary_size / 2, rope.interleaved};
  }

  template <class Tile>
  Pair<Lanes> load(const Tile& tile, const DenseRow& head) const {
    if (!interleaved) return {tile.load(head), tile.load(head.from(count))};
    const auto tiles = tile.doubled();
    return deinterleave(tiles.first.load(head), tiles.second.load(head));
  }

  template <class Tile>
  void store(const Tile& tile, const DenseRow& head, const Pair<Lanes>& pairs) const {
    if (!interleaved) {
      tile.store(head, pairs.first);
      return tile.store(head.from(count), pairs.second);
    }
    const auto tiles = tile.doubled();
    const Pair<Lanes> channels = interleave(pairs.first, pairs.second);
    tiles.first.store(head, channels.first);
    tiles.second.store(head, channels.second);
  }
};

// The cosines and sines of one head, in float32 and with the pairs' channels apart. Heads that
// share their tables then convert them only once.
class Rotation {
 public:
  explicit Rotation(const RopeSettings& rope) : rope_(rope) {}

  void move_to(uint32_t token, int head) {
    if (rope_.rotary_size == 0) return;
    const Span cos_span = rope_.cos.at(token, head), sin_span = rope_.sin.at(token, head);
    if (cos_span.data == cos_source_ && sin_span.data == sin_source_) return;
    cos_source_ = cos_span.data;
    sin_source_ = sin_span.data;
    alignas(64) float copies[2][kShortTile];
    const DenseRow cos = as_dense(cos_span, copies[0]), sin = as_dense(sin_span, copies[1]);
    const PairLayout layout = PairLayout::of(rope_);
    each_tile(0, layout.count, [&](const auto& tile) {
      const auto read = [&](const DenseRow& table) {
        if (!rope_.table_per_pair) return layout.load(tile, table);
        const Lanes both = tile.load(table);
        return Pair<Lanes>{both, both};
      };
      const Pair<Lanes> cosines = read(cos), sines = read(sin);
      store_lanes(cosines_.first + tile.begin, cosines.first);
      store_lanes(cosines_.second + tile.begin, cosines.second);
      store_lanes(sines_.first + tile.begin, rope_.transposed ? -sines.second : sines.first);
      store_lanes(sines_.second + tile.begin, rope_.transposed ? -sines.first : sines.second);
    });
  }

  template <class Tile>
  Pair<Lanes> operator()(const Tile& tile, const Pair<Lanes>& pairs) const {
    const auto read = [&](const float* table) { return load_lanes(table + tile.begin); };
    return {fma(pairs.first, read(cosines_.first), -(pairs.second * read(sines_.first))),
            fma(pairs.second, read(cosines_.second), pairs.first * read(sines_.second))};
  }

 private:
  // The real and imaginary parts of a complex table are strided.
  DenseRow as_dense(const Span& table, float* copy) const {
    if (table.stride == float_size(table.dtype)) return dense_row(table);
    load_floats(table, copy, rope_.table_width());
    return dense_row(copy);
  }

  alignas(64) Pair<float[kShortTile / 2]> cosines_, sines_;
  const RopeSettings& rope_;
  const char *cos_source_ = nullptr, *sin_source_ = nullptr;
};

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
