#include "backward/totals.h"

#include "common/launch.cuh"
#include "common/tile.h"

namespace ditfuse {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 12;  // loads that a thread has in flight

// A block takes 2^lane_bits runs of kCount elements of one gradient. Its threads form slices of
// that many, which take the partial rows in turn.
template <int kCount>
struct TotalsGrid {
  struct Part {
    uint32_t first_block;
    uint32_t partials;  // for each row of the gradient
    int lane_bits;
    Divisor by_columns;
  };

  Part parts[Totals::kMost];

  static std::string name() { return std::to_string(kCount * sizeof(float)) + "B"; }
};

template <int kCount>
struct alignas(kCount * sizeof(float)) Run : Floats<kCount> {
  DITFUSE_DEVICE void operator+=(const Run& other) {
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) (*this)[i] += other[i];
  }
};

// Leaves the sums over all slices in the first.
template <int kCount>
DITFUSE_DEVICE void merge_slices(Run<kCount>& sum, uint32_t lanes) {
  __shared__ Run<kCount> sums[kThreads];
  for (uint32_t half = kThreads / 2; half >= lanes; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
}

template <int kCount>
__global__ void __launch_bounds__(kThreads)
    totals_kernel(Overlap overlap, const __grid_constant__ Totals totals,
                  const __grid_constant__ TotalsGrid<kCount> grid) {
  int which = totals.count - 1;
  while (blockIdx.x < grid.parts[which].first_block) --which;
  const Total total = totals.totals[which];
  const auto part = grid.parts[which];
  const uint32_t lanes = 1u << part.lane_bits, slices = kThreads >> part.lane_bits;
  const uint32_t slice = threadIdx.x >> part.lane_bits, lane = threadIdx.x & (lanes - 1);
  // The scratch's size keeps these within 32 bits.
  const uint32_t element = ((blockIdx.x - part.first_block) * lanes + lane) * kCount;
  const uint32_t row = part.by_columns.divide(element);
  const uint32_t column = element - row * static_cast<uint32_t>(total.columns);
  const uint32_t partials = row < total.rows ? part.partials : 0;
  const char* from = total.partials.row(row * partials + slice).from(column).data;
  const int64_t step = total.partials.row_step * slices;
  // A walk that starts beside this kernel can take a quarter longer.
  wait_for_previous_kernel<false>(overlap);
  Run<kCount> sum{};
  DITFUSE_DO_NOT_UNROLL
  for (uint32_t item = slice; item < partials; item += kBatch * slices) {
    Run<kCount> batch[kBatch] = {};
    DITFUSE_UNROLL
    for (int i = 0; i < kBatch; ++i, from += step) {
      if (item + i * slices < partials) batch[i] = load<Run<kCount>>(from);
    }
    DITFUSE_UNROLL
    for (const auto& partial : batch) sum += partial;
  }
  merge_slices(sum, lanes);
  if (slice != 0 || partials == 0) return;
  const Span to = total.gradient.row(row).from(column);
  DITFUSE_UNROLL
  for (int i = 0; i < kCount; ++i) store_float(to.from(i).data, to.dtype, sum[i]);
}

template <int kCount>
void launch_totals(const Totals& totals, int64_t items, const Stream& stream) {
  TotalsGrid<kCount> grid{};
  int64_t blocks = 0;
  for (int t = 0; t < totals.count; ++t) {
    const Total& total = totals.totals[t];
    const int64_t partials = items / total.rows;
    // As many lanes as leave each thread a single batch, or else one sector's worth.
    int bits = kCount == 1 ? 3 : 1;
    while ((kThreads >> (bits + 1)) * kBatch >= partials) ++bits;
    grid.parts[t] = {static_cast<uint32_t>(blocks), static_cast<uint32_t>(partials), bits,
                     Divisor::of(total.columns)};
    blocks += ceil_div(total.rows * total.columns, kCount << bits);
  }
  launch(cuda_variant<Totals, TotalsGrid<kCount>>, totals_kernel<kCount>, blocks, dim3(kThreads),
         stream, totals, grid);
}

}  // namespace

void add_up_cuda(const Totals& totals, int64_t items, const Stream& stream) {
  if (totals.count == 0) return;
  const auto has_quads = [](const Total& total) { return total.columns % 4 == 0; };
  if (std::all_of(totals.totals, totals.totals + totals.count, has_quads)) {
    return launch_totals<4>(totals, items, stream);
  }
  launch_totals<1>(totals, items, stream);
}

}  // namespace ditfuse
