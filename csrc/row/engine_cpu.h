// The row engine on the CPU: one thread walks along a row.
#pragma once

#include "common/cpu.h"
#include "common/tile_cpu.h"
#include "common/variant.h"
#include "row/engine.h"

namespace ditfuse {

template <int kColumns>
struct CpuTeam {
  using Tile = CpuTile<kColumns>;
  using Total = double;  // keeps the error independent of the width
  static constexpr bool kHoldsRow = false;
  static constexpr bool kStashesRow = false;

  bool fits(int64_t width) const { return width <= Tile::kSize; }
  float sum(float total) const { return total; }

  template <class F>
  void each_tile(int64_t width, F&& f) const {
    for (int64_t begin = 0; begin < width; begin += Tile::kSize) f(Tile(begin, width));
  }
};

template <class Program>
void run_rows(const Program& program) {
  cpu_variant<Program>.count_launch();
  parallel_for(program.rows, program.width, [&](int64_t row) {
    CpuTeam<kLongTile> team;
    normalize_row(program, team, program.locate(static_cast<uint32_t>(row)), program.width);
  });
}

}  // namespace ditfuse
