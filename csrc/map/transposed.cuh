// The map engine for a program with one transposed input. A block reads its part of that input down
// the rows, and its threads then trade vectors, so that each has the columns it works on.
#pragma once

#include "map/engine.cuh"

namespace ditfuse {

// Larger blocks, and more vectors a thread, measured slower.
inline constexpr int kTradingRows = kWarp;
inline constexpr int kTradingLanes = 8;

template <class T>
struct TradingTile : PackedTile<T, 16 / sizeof(T), 1> {
  using Base = PackedTile<T, 16 / sizeof(T), 1>;
  using Base::Base;

  typename Base::Fetched traded;

  static std::string name() { return Base::name() + "/transposed"; }

  DITFUSE_DEVICE typename Base::Fetched fetch(const Span& span) const {
    return span.step == sizeof(T) ? Base::fetch(span) : traded;
  }
};

template <class Program, class T>
__global__ void __launch_bounds__(kTradingRows* kTradingLanes)
    transposed_map_kernel(Overlap overlap, const __grid_constant__ Program program,
                          const __grid_constant__ Operand input, MapGrid grid) {
  using Tile = TradingTile<T>;
  // The padding keeps both directions free of bank conflicts.
  __shared__ uint4 vectors[kTradingRows][kTradingLanes + 1];
  const uint32_t row_block = grid.by_segments.divide(blockIdx.x);
  const int64_t begin =
      int64_t{blockIdx.x - row_block * grid.segments} * (kTradingLanes * Tile::kSize);
  const uint32_t top = row_block * kTradingRows;

  const uint32_t read_row = threadIdx.x % kTradingRows, read_lane = threadIdx.x / kTradingRows;
  const int64_t column = begin + read_lane * Tile::kSize;
  const Span source = input.row(top + read_row).from(column);
  wait_for_previous_kernel(overlap);
  Pack<T, Tile::kSize> pack;
  if (top + read_row < program.rows && column < program.width) pack.load_apart(source);
  vectors[read_row][read_lane] = bit_cast<uint4>(pack);

  const uint32_t row = threadIdx.x / kTradingLanes, lane = threadIdx.x % kTradingLanes;
  Tile tile(begin, program.width, lane, kTradingLanes);
  const auto prepared = program.prepare(tile, top + row);
  __syncthreads();
  const uint4 vector = vectors[row][lane];
  memcpy(tile.traded.packs[0].words, &vector, sizeof vector);
  if (top + row < program.rows) program(tile, prepared);
}

// The program's other operands must be packable, in whole vectors of the input's dtype.
template <class Program>
void launch_transposed(const Program& program, const Operand& input, const Stream& stream) {
  with_float_type(input.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t segments = ceil_div(program.width, kTradingLanes * TradingTile<T>::kSize);
    const MapGrid grid{Divisor::of(segments), static_cast<uint32_t>(segments)};
    launch(cuda_variant<Program, TradingTile<T>>, transposed_map_kernel<Program, T>,
           ceil_div(program.rows, kTradingRows) * segments, dim3(kTradingRows * kTradingLanes),
           stream, program, input, grid);
  });
}

}  // namespace ditfuse
