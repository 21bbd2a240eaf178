// The elementwise engine for a program with one transposed input. A block reads its part of that
// input with consecutive threads on consecutive rows, which coalesces, and then transposes it
// through shared memory so that each thread has the columns that it works on.
#pragma once

#include "engines/elementwise/engine.cuh"

namespace ditfuse {

// A block covers this many rows, and this many vectors of each. Larger blocks, and more than one
// vector a thread, measured slower.
inline constexpr int kTransposeRows = kWarpSize;
inline constexpr int kTransposeVectors = 8;

// Returns the values that the kernel has transposed when the program loads the input whose columns
// are not contiguous, so programs need no change.
template <class T>
struct TransposedTile : PackedTile<T, kVectorBytes / sizeof(T), 1> {
  using Base = PackedTile<T, kVectorBytes / sizeof(T), 1>;
  using Base::Base;

  typename Base::Loaded transposed;

  static std::string name() { return Base::name() + "/transposed"; }

  DITFUSE_DEVICE typename Base::Loaded load(const Span& span) const {
    return span.stride == sizeof(T) ? Base::load(span) : transposed;
  }
};

template <class Program, class T>
__global__ void __launch_bounds__(kTransposeRows* kTransposeVectors)
    transposed_elementwise_kernel(Overlap overlap, const __grid_constant__ Program program,
                                  const __grid_constant__ Operand input, ElementwiseGrid grid) {
  using Tile = TransposedTile<T>;
  // The extra column avoids bank conflicts in both the writes and the reads.
  __shared__ uint4 vectors[kTransposeRows][kTransposeVectors + 1];
  const uint32_t row_block = grid.by_segments.divide(blockIdx.x);
  const int64_t begin =
      int64_t{blockIdx.x - row_block * grid.segments} * (kTransposeVectors * Tile::kSize);
  const uint32_t top = row_block * kTransposeRows;

  const uint32_t read_row = threadIdx.x % kTransposeRows,
                 read_vector = threadIdx.x / kTransposeRows;
  const int64_t column = begin + read_vector * Tile::kSize;
  const Span source = input.row(top + read_row).from(column);
  wait_for_previous_kernel(overlap);
  Pack<T, Tile::kSize> pack;
  if (top + read_row < program.rows && column < program.width) pack.load_strided(source);
  vectors[read_row][read_vector] = bit_cast<uint4>(pack);

  const uint32_t row = threadIdx.x / kTransposeVectors, rank = threadIdx.x % kTransposeVectors;
  Tile tile(begin, program.width, rank, kTransposeVectors);
  const auto prepared = program.prepare(tile, top + row);
  __syncthreads();
  const uint4 vector = vectors[row][rank];
  memcpy(tile.transposed.packs[0].words, &vector, sizeof vector);
  if (top + row < program.rows) program(tile, prepared);
}

// The program's other operands must be packable, in whole vectors of the input's dtype.
template <class Program>
void launch_transposed(const Program& program, const Operand& input, const Stream& stream) {
  with_float_type(input.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t segments = ceil_div(program.width, kTransposeVectors * TransposedTile<T>::kSize);
    const ElementwiseGrid grid{Divisor::of(segments), static_cast<uint32_t>(segments)};
    launch(cuda_variant<Program, TransposedTile<T>>, transposed_elementwise_kernel<Program, T>,
           ceil_div(program.rows, kTransposeRows) * segments,
           dim3(kTransposeRows * kTransposeVectors), stream, program, input, grid);
  });
}

}  // namespace ditfuse
