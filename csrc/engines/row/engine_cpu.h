// The row engine on the CPU, where a row group is a single thread.
#pragma once

#include "common/cpu.h"
#include "common/tile_cpu.h"
#include "common/variant.h"
#include "engines/row/engine.h"

namespace ditfuse {

template <int kColumns>
struct CpuRowGroup {
  using Tile = CpuTile<kColumns>;
  using Total = double;  // so that a sum's error does not grow with the width
  static constexpr bool kRowInRegisters = false;
  static constexpr bool kRowInSharedMemory = false;
  static constexpr bool kRoundsRow = false;

  int64_t seam = 0;

  bool fits(int64_t width) const { return seam == 0 && width <= Tile::kSize; }

  template <class Op>
  float reduce(Op, float total) const {
    return total;
  }

  template <class F>
  void each_tile(int64_t width, F&& f) const {
    each_step<int64_t>(seam, width, Tile::kSize,
                       [&](int64_t begin, int64_t end) { f(Tile(begin, end)); });
  }
};

template <class Program>
void run_rows(const Program& program, int64_t seam = 0) {
  cpu_variant<Program>.count_launch();
  parallel_for(program.rows, program.width, [&](int64_t row) {
    CpuRowGroup<kLongTile> group{seam};
    process_row(program, group, program.locate(static_cast<uint32_t>(row)), program.width);
  });
}

}  // namespace ditfuse
