// The FP8 of a row that is a, f(a) or f(a) * b, with the columns of a prefix ahead of it, as a
// program for the row engine. The prefix is attention's output where a block projects that together
// with its MLP's.
#pragma once

#include <string>

#include "common/constant.h"
#include "common/stream.h"
#include "ops/store_row.h"

namespace ditfuse {

struct Quantize {
  int64_t rows;
  int width;  // of the result
  int seam;   // the prefix's width
  bool activates;
  ActivationKind kind;  // kSilu only together with b
  Operand prefix, a, b;
  Fp8Rows out;

  DType dtype() const { return out.dtype; }
  bool packable(int count) const {
    return seam % count == 0 && ditfuse::packable(count, width, {&a, &b, &prefix});
  }
};

template <bool kGated>
struct QuantizeProgram : Quantize {
  // The spans of a and b are moved back by the seam, so that the result's columns index them.
  struct Row {
    Span prefix, a, b;
    Fp8Rows::Row out;
  };

  static std::string name() { return kGated ? "fp8_gated_activation" : "fp8_quantize"; }
  // Either way a thread has four loads in flight.
  static constexpr int kVectors = kGated ? 2 : 4;
  static constexpr int max_registers(int) { return 64; }

  DITFUSE_NO_EXEC_CHECK
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input([[maybe_unused]] F&& f) const {
    // With two inputs, a prefetch costs 3 to 15% on an H100.
    if constexpr (!kGated) {
      f(a, width - seam);
      f(prefix, seam);
    }
  }

  DITFUSE_HOST_DEVICE Row locate(uint32_t r) const {
    return {prefix.row(r), a.row(r).from(-seam), kGated ? b.row(r).from(-seam) : Span{},
            out.row(r)};
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void prologue(const Tile& tile, Row& row,
                                    typename Tile::Values& values) const {
    const bool is_prefix = tile.column(0) < seam;
    // Choosing between references to the spans, instead of copies, would put them in local memory.
    const auto inputs = tile.load(is_prefix ? Span{row.prefix} : Span{row.a});
    if (is_prefix || !activates) return tile.each([&](int i) { values[i] = inputs[i]; });
    activate<kGated>(tile, kind, inputs, row.b, values);
  }

  template <class Group, class Sweep>
  DITFUSE_HOST_DEVICE void epilogue(Group& group, const Row& row, Sweep&& sweep) const {
    store_row(row.out, group, sweep, [](const auto&, auto&) {});
  }
};

void run_cpu(const Quantize& op);
void run_cuda(const Quantize& op, const Stream& stream);

}  // namespace ditfuse
