// The row engine, for ops that reduce over a row. A row group is the threads that share one row:
// part of a warp or a whole block on CUDA, and a single thread on the CPU.
//
// A Program supplies
//   rows, width, name()
//   dtype(), packable(count)     which select the CUDA kernel
//   max_registers(vectors)       the register limit for a thread that holds that many vectors
//   each_prefetched_input(f)     calls f for the inputs to prefetch into L2 (see RowPrefetch)
//   locate(number)               returns a Row: the row's addresses, and anything the prologue
//                                passes to the epilogue. It runs before the wait for the previous
//                                kernel, so it must not read any tensor.
//   prologue(tile, row, values)  computes one tile of the row's values; it may run in every sweep
//   epilogue(group, row, sweep)  reduces the row (see reduce_row) and stores the results.
//                                sweep(f) calls f(tile, values) for each of this thread's tiles,
//                                and may be called any number of times. If f changes the values,
//                                the next sweep sees the change only where group.fits(width).
//   seam                         only if the row is joined from two parts: the column at which the
//                                second begins. No tile holds columns of both.
// A Group supplies
//   Tile, each_tile(width, f)    calls f(tile) for each of this thread's tiles
//   fits(width)                  whether one tile a thread covers the row
//   Total, reduce(op, value)     see RowReducer
//   kRowInRegisters              whether every row that it is given fits
//   kRowInSharedMemory           whether it has save(tile, values) and restore(tile, values)
//   kRoundsRow                   whether that rounds the values to the activations' dtype
#pragma once

#include "common/tile.h"

namespace ditfuse {

// Calls f(begin, end) for steps along a joined row. `end` is that of the part that `begin` lies in.
DITFUSE_NO_EXEC_CHECK
template <class Index, class F>
DITFUSE_HOST_DEVICE void each_step(Index seam, Index width, Index step, F&& f) {
  for (Index begin = 0; begin < width;) {
    const Index end = begin < seam ? seam : width;
    f(begin, end);
    begin = end - begin > step ? begin + step : end;
  }
}

// Makes repeated sweeps over a row. `load(tile)` is called only when the tile's values are not
// still there from the previous sweep: once if the row fits in the group's tiles, else every time.
template <class Group>
class RowSweeper {
 public:
  template <class Load>
  DITFUSE_HOST_DEVICE RowSweeper(const Group& group, int64_t width, const Load& load)
      : group_(group), width_(width) {
    if constexpr (Group::kRowInRegisters) group.each_tile(width, load);
  }

  template <class Load, class F>
  DITFUSE_HOST_DEVICE void sweep(const Load& load, F&& f) {
    group_.each_tile(width_, [&](const auto& tile) {
      if (!loaded_) load(tile);
      loaded_ = group_.fits(width_);
      f(tile);
    });
  }

 private:
  const Group& group_;
  int64_t width_;
  bool loaded_ = Group::kRowInRegisters;
};

// `width` is 0 for a group past the last row, which must still take part in its warp's shuffles.
template <class Program, class Group, class Row>
DITFUSE_HOST_DEVICE void process_row(const Program& program, Group& group, Row row, int64_t width) {
  typename Group::Tile::Values values;
  const auto load = [&](const auto& tile) {
    if constexpr (Group::kRowInSharedMemory) {
      if (group.restore(tile, values)) return;
    }
    program.prologue(tile, row, values);
    if constexpr (Group::kRowInSharedMemory) group.save(tile, values);
  };
  RowSweeper<Group> sweeper(group, width, load);
  program.epilogue(group, row, [&](auto&& f) {
    sweeper.sweep(load, [&](const auto& tile) { f(tile, values); });
  });
}

}  // namespace ditfuse
