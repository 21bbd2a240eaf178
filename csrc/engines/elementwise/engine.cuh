// The elementwise engine, for ops with no reduction. A Program supplies
//   rows, width, name()
//   dtype(), packable(count)    which select the CUDA kernel
//   prepare(tile, row)          returns the addresses, or whatever else operator() needs. It runs
//                               before the wait for the previous kernel, so it must not read any
//                               tensor.
//   operator()(tile, prepared)  loads, computes and stores one tile
#pragma once

#include "common/launch.cuh"
#include "common/registers.h"
#include "common/tile.cuh"
#include "engines/elementwise/plan.h"

namespace ditfuse {

struct ElementwiseGrid {
  Divisor by_segments;
  uint32_t segments;
};

// Left to itself, the compiler makes an unpacked kernel spill on sm_120. A 0 asks for no minimum.
template <class Program, class Tile>
__global__ void __launch_bounds__(kMaxSegmentThreads,
                                  kSpareRegisters > 0 && Tile::kSize == kUnpackedElements ? 3 : 0)
    elementwise_kernel(Overlap overlap, const __grid_constant__ Program program,
                       ElementwiseGrid grid) {
  const uint32_t row_block = grid.by_segments.divide(blockIdx.x);
  const uint32_t segment = blockIdx.x - row_block * grid.segments;
  const uint32_t row = row_block * blockDim.y + threadIdx.y;
  const int64_t begin = int64_t{segment} * (blockDim.x * Tile::kSize);
  const Tile tile(begin, program.width, threadIdx.x, blockDim.x);
  const auto prepared = program.prepare(tile, row);
  wait_for_previous_kernel(overlap);
  if (row < program.rows) program(tile, prepared);
}

template <class Tile, class Program>
void launch_elementwise_kernel(const Program& program, const Stream& stream) {
  const ElementwisePlan plan = plan_elementwise(program.width, Tile::kSize);
  const int rows = plan.rows_per_block;
  const ElementwiseGrid grid{Divisor::of(plan.segments), static_cast<uint32_t>(plan.segments)};
  launch(cuda_variant<Program, Tile>, elementwise_kernel<Program, Tile>,
         ceil_div(program.rows, rows) * plan.segments, dim3(plan.threads_per_row, rows), stream,
         program, grid);
}

template <class Program>
void launch_elementwise(const Program& program, const Stream& stream) {
  if (!program.packable(4)) {
    // The dense tile computes no addresses at run time, but interleaves a whole warp, so it pays
    // only if the row fills more than half of what a warp holds.
    using Dense = ElementTile<kUnpackedElements, kWarpSize>;
    if (program.packable(1) && 2 * program.width > kWarpSize * kUnpackedElements)
      return launch_elementwise_kernel<Dense>(program, stream);
    return launch_elementwise_kernel<ElementTile<kUnpackedElements>>(program, stream);
  }
  with_float_type(program.dtype(), [&](auto type) {
    using T = decltype(type);
    // With no reduction to wait for, 16 bytes a thread keep memory busy. Rows that are aligned to
    // only 8 bytes move them as two vectors.
    if constexpr (sizeof(T) == 2) {
      if (!program.packable(8))
        return launch_elementwise_kernel<PackedTile<T, 4, 2>>(program, stream);
    }
    launch_elementwise_kernel<PackedTile<T, kVectorBytes / sizeof(T), 1>>(program, stream);
  });
}

}  // namespace ditfuse
