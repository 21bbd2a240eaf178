#include "backward/totals.h"

#include "common/launch.cuh"

namespace ditfuse {
namespace {

constexpr int kThreads = 512;
constexpr int kMostSlices = 64;  // which leaves a block one sector of each partial row
constexpr int kBatch = 20;       // loads that a thread has in flight

// A block takes kThreads / slices elements of one gradient, and deals their partials to the slices.
struct TotalsGrid {
  struct Part {
    uint32_t first_block;
    uint32_t run;
    int slices;
  };

  Part parts[Totals::kMost];

  static std::string name() { return "sliced"; }
};

__global__ void __launch_bounds__(kThreads)
    totals_kernel(const __grid_constant__ Totals totals, const __grid_constant__ TotalsGrid grid) {
  __shared__ float slice_sums[kThreads];
  int which = totals.count - 1;
  while (blockIdx.x < grid.parts[which].first_block) --which;
  const Total& total = totals.totals[which];
  const TotalsGrid::Part& part = grid.parts[which];
  const uint32_t elements = kThreads / part.slices;
  const uint32_t slice = threadIdx.x / elements;
  // The scratch's size keeps these within 32 bits.
  const uint32_t element = (blockIdx.x - part.first_block) * elements + threadIdx.x % elements;
  const uint32_t row = element / static_cast<uint32_t>(total.columns);
  const uint32_t column = element % static_cast<uint32_t>(total.columns);
  const bool live = row < total.rows;
  wait_for_previous_kernel();
  const char* from = total.partials.row(row * part.run + slice).from(column).data;
  const int64_t step = total.partials.row_step * part.slices;
  float sum = 0.0f;
  for (uint32_t item = slice; live && item < part.run; item += kBatch * part.slices) {
    float partials[kBatch];
    DITFUSE_UNROLL
    for (int i = 0; i < kBatch; ++i, from += step) {
      partials[i] = item + i * part.slices < part.run ? load<float>(from) : 0.0f;
    }
    DITFUSE_UNROLL
    for (const float partial : partials) sum += partial;
  }
  for (uint32_t half = kThreads / 2; half >= elements; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) slice_sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += slice_sums[threadIdx.x + half];
  }
  if (slice != 0 || !live) return;
  store_float(total.gradient.row(row).from(column).data, total.gradient.dtype, sum);
}

}  // namespace

void add_up_cuda(const Totals& totals, int64_t items, const Stream& stream) {
  if (totals.count == 0) return;
  TotalsGrid grid{};
  int64_t blocks = 0;
  for (int t = 0; t < totals.count; ++t) {
    const Total& total = totals.totals[t];
    const int64_t run = items / total.rows;
    int slices = 1;
    while (slices < kMostSlices && slices * 4 < run) slices *= 2;
    grid.parts[t] = {static_cast<uint32_t>(blocks), static_cast<uint32_t>(run), slices};
    blocks += ceil_div(total.rows * total.columns, kThreads / slices);
  }
  launch(cuda_variant<Totals, TotalsGrid>, totals_kernel, blocks, dim3(kThreads), stream, totals,
         grid);
}

}  // namespace ditfuse
