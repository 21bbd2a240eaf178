#include "engines/backward/reduce_partials.h"

#include "common/launch.cuh"
#include "common/tile.h"

namespace ditfuse {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 12;  // loads that a thread has in flight

// Each output gets a range of blocks. A block's threads form slices of 2^slice_bits threads. One
// slice covers the block's part of the gradient, at kCount elements a thread; the slices take the
// partial rows in turn, and their sums are merged at the end.
template <int kCount>
struct PartialsGrid {
  struct Part {
    uint32_t first_block;
    uint32_t partials;  // for each row of the gradient
    int slice_bits;
    Divisor by_columns;
  };

  Part parts[ReducePartials::kMaxOutputs];

  static std::string name() { return std::to_string(kCount * sizeof(float)) + "B"; }
};

template <int kCount>
struct alignas(kCount * sizeof(float)) Vector : Floats<kCount> {
  DITFUSE_DEVICE void operator+=(const Vector& other) {
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) (*this)[i] += other[i];
  }
};

// A tree reduction across slices of `threads` threads. The first slice ends up with the result.
template <int kCount>
DITFUSE_DEVICE void merge_slices(Vector<kCount>& sum, uint32_t threads) {
  __shared__ Vector<kCount> sums[kThreads];
  for (uint32_t half = kThreads / 2; half >= threads; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
}

template <int kCount>
__global__ void __launch_bounds__(kThreads)
    reduce_partials_kernel(Overlap overlap, const __grid_constant__ ReducePartials reduce,
                           const __grid_constant__ PartialsGrid<kCount> grid) {
  int which = reduce.count - 1;
  while (blockIdx.x < grid.parts[which].first_block) --which;
  const ReducePartials::Output output = reduce.outputs[which];
  const auto part = grid.parts[which];
  const uint32_t threads = 1u << part.slice_bits, slices = kThreads >> part.slice_bits;
  const uint32_t slice = threadIdx.x >> part.slice_bits, rank = threadIdx.x & (threads - 1);
  // The scratch is small enough that element numbers fit in 32 bits.
  const uint32_t element = ((blockIdx.x - part.first_block) * threads + rank) * kCount;
  const uint32_t row = part.by_columns.divide(element);
  const uint32_t column = element - row * static_cast<uint32_t>(output.columns);
  const uint32_t partials = row < output.rows ? part.partials : 0;
  const char* from = output.partials.row(row * partials + slice).from(column).data;
  const int64_t stride = output.partials.row_stride * slices;
  // The next kernel is not released early: a backward pass that starts while this kernel is running
  // can take a quarter longer.
  wait_for_previous_kernel<false>(overlap);
  Vector<kCount> sum{};
  DITFUSE_DO_NOT_UNROLL
  for (uint32_t item = slice; item < partials; item += kBatch * slices) {
    Vector<kCount> batch[kBatch] = {};
    DITFUSE_UNROLL
    for (int i = 0; i < kBatch; ++i, from += stride) {
      if (item + i * slices < partials) batch[i] = load_as<Vector<kCount>>(from);
    }
    DITFUSE_UNROLL
    for (const auto& partial : batch) sum += partial;
  }
  merge_slices(sum, threads);
  if (slice != 0 || partials == 0) return;
  const Span to = output.gradient.row(row).from(column);
  DITFUSE_UNROLL
  for (int i = 0; i < kCount; ++i) store_float(to.from(i).data, to.dtype, sum[i]);
}

template <int kCount>
void launch_reduce(const ReducePartials& reduce, int64_t partial_rows, const Stream& stream) {
  PartialsGrid<kCount> grid{};
  int64_t blocks = 0;
  for (int t = 0; t < reduce.count; ++t) {
    const ReducePartials::Output& output = reduce.outputs[t];
    const int64_t partials = partial_rows / output.rows;
    // Use the widest slices that still let each thread load its share of the partial rows in one
    // batch. The narrowest slice reads one 32-byte sector.
    int bits = kCount == 1 ? 3 : 1;
    while ((kThreads >> (bits + 1)) * kBatch >= partials) ++bits;
    grid.parts[t] = {static_cast<uint32_t>(blocks), static_cast<uint32_t>(partials), bits,
                     Divisor::of(output.columns)};
    blocks += ceil_div(output.rows * output.columns, kCount << bits);
  }
  launch(cuda_variant<ReducePartials, PartialsGrid<kCount>>, reduce_partials_kernel<kCount>, blocks,
         dim3(kThreads), stream, reduce, grid);
}

}  // namespace

void run_cuda(const ReducePartials& reduce, int64_t partial_rows, const Stream& stream) {
  if (reduce.count == 0) return;
  const auto has_quads = [](const ReducePartials::Output& output) {
    return output.columns % 4 == 0;
  };
  if (std::all_of(reduce.outputs, reduce.outputs + reduce.count, has_quads)) {
    return launch_reduce<4>(reduce, partial_rows, stream);
  }
  launch_reduce<1>(reduce, partial_rows, stream);
}

}  // namespace ditfuse
