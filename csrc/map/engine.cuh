// Ops with no reduction, on CUDA. A Program supplies rows, width, packable(count), and
// operator()(tile, prepare(tile, row)), where prepare reads no tensor.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/tile.cuh"
#include "map/plan.h"

namespace ditfuse {

struct MapGrid {
  Divisor by_segments;
  uint32_t segments;
};

template <class Program, class Tile>
__global__ void __launch_bounds__(kMaxSegmentLanes)
    map_kernel(Overlap overlap, const __grid_constant__ Program program, MapGrid grid) {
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
void launch_map_kernel(const Program& program, const Stream& stream) {
  const MapPlan plan = plan_map(program.width, Tile::kSize);
  // Smaller blocks would finish faster than the card can start them.
  const int rows = std::max(kSharedBlock / plan.lanes, 1);
  const MapGrid grid{Divisor::of(plan.segments), static_cast<uint32_t>(plan.segments)};
  launch(cuda_variant<Program, Tile>, map_kernel<Program, Tile>,
         ceil_div(program.rows, rows) * plan.segments, dim3(plan.lanes, rows), stream, program,
         grid);
}

template <class Program>
void launch_map(const Program& program, DType dtype, const Stream& stream) {
  if (!program.packable(4)) {
    // A dense tile needs no arithmetic for its addresses, but a whole warp on the row.
    using Dense = ElementTile<kMapElements, kWarp>;
    if (program.packable(1) && 2 * program.width > kWarp * kMapElements)
      return launch_map_kernel<Dense>(program, stream);
    return launch_map_kernel<ElementTile<kMapElements>>(program, stream);
  }
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    // 16 bytes a thread is enough to fill the memory pipeline when nothing waits on a reduction.
    if constexpr (sizeof(T) == 2) {
      if (!program.packable(8)) return launch_map_kernel<PackedTile<T, 4, 2>>(program, stream);
    }
    launch_map_kernel<PackedTile<T, 16 / sizeof(T), 1>>(program, stream);
  });
}

}  // namespace ditfuse
