// Nearest upsampling by whole factors, as a program for the elementwise engine. A row is the
// channels of one input position, which are read once and stored to each of its copies.
#pragma once

#include <string>

#include "common/layout.h"
#include "common/stream.h"
#include "common/tile.h"

namespace ditfuse {

struct Upsample {
  struct Row {
    Span x, out;
  };

  int64_t rows;
  int64_t width;
  Operand x;
  Operand out;     // the first copy of each row
  Axis copies[3];  // along frames, height and width: their number, and the bytes between them

  static std::string name() { return "upsample"; }
  DType dtype() const { return x.dtype; }
  bool packable(int count) const { return ditfuse::packable(count, width, {&x, &out}); }

  template <class Tile>
  DITFUSE_HOST_DEVICE Row prepare(const Tile&, uint32_t r) const {
    return {x.row(r), out.row(r)};
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, const Row& row) const {
    const auto xs = tile.load(row.x);
    typename Tile::Values values;
    tile.each([&](int i) { values[i] = xs[i]; });
    const auto each_copy = [](const Axis& axis, Span to, auto&& f) {
      DITFUSE_DO_NOT_UNROLL
      for (int64_t i = 0; i < axis.size; ++i, to = to.offset(axis.stride)) f(to);
    };
    each_copy(copies[0], row.out, [&](const Span& frame) {
      each_copy(copies[1], frame, [&](const Span& line) {
        each_copy(copies[2], line, [&](const Span& to) { tile.store(to, values); });
      });
    });
  }
};

void run_cpu(const Upsample& op);
void run_cuda(const Upsample& op, const Stream& stream);

}  // namespace ditfuse
