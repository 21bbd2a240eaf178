#include "engines/gather/gather.h"

#include "common/launch.cuh"

namespace ditfuse {
namespace {

constexpr int kTile = Gather::kTile;
constexpr int kLines = 4;  // a block is kTile by kLines threads

template <class T>
struct Element {
  static std::string name() { return std::to_string(sizeof(T)) + "B"; }
};

template <class T>
__global__ void __launch_bounds__(kTile* kLines)
    gather_kernel(Overlap overlap, const __grid_constant__ Gather gather, uint32_t across) {
  // Padding each row by one bank avoids conflicts in both the writes and the reads.
  constexpr int kPitch = kTile + (sizeof(T) < 4 ? 4 / sizeof(T) : 1);
  __shared__ T tile[kTile * kPitch];
  __shared__ int64_t offsets[2][kTile];

  // Tiles are copied last to first, so that the first rows are still in L2 when the next kernel
  // starts on them.
  const uint32_t block = gridDim.x - 1 - blockIdx.x;
  const int64_t top = int64_t{block / across} * kTile;
  const int64_t left = int64_t{block % across} * kTile;
  const int lane = threadIdx.x;
  // Two rows of threads compute the source offsets of the tile's rows and columns. Positions past
  // an edge repeat the last one, so the loads below need no bounds check.
  if (threadIdx.y < 2) {
    const GatherSide& side = threadIdx.y == 0 ? gather.rows : gather.columns;
    const int64_t index = (threadIdx.y == 0 ? top : left) + lane;
    offsets[threadIdx.y][lane] = side.offset(min(index, side.count - 1));
  }
  __syncthreads();
  wait_for_previous_kernel(overlap);

  // Consecutive threads read along whichever side is closer together in the source.
  const int along = gather.rows_are_closer ? 0 : 1;
  const char* const from = gather.source + offsets[along][lane];
  T values[kTile / kLines];
  DITFUSE_UNROLL
  for (int i = 0; i < kTile / kLines; ++i) {
    values[i] = load_as<T>(from + offsets[1 - along][i * kLines + threadIdx.y]);
  }
  const int lane_pitch = gather.rows_are_closer ? kPitch : 1;
  const int line_pitch = gather.rows_are_closer ? 1 : kPitch;
  DITFUSE_UNROLL
  for (int i = 0; i < kTile / kLines; ++i) {
    tile[lane * lane_pitch + (i * kLines + threadIdx.y) * line_pitch] = values[i];
  }
  __syncthreads();

  if (left + lane >= gather.columns.count) return;
  const int height = static_cast<int>(min(gather.rows.count - top, int64_t{kTile}));
  T* to = reinterpret_cast<T*>(gather.target) + (top + threadIdx.y) * gather.columns.count + left;
  DITFUSE_UNROLL
  for (int i = 0; i < kTile / kLines; ++i, to += kLines * gather.columns.count) {
    const int row = i * kLines + threadIdx.y;
    if (row < height) to[lane] = tile[row * kPitch + lane];
  }
}

}  // namespace

void run_cuda(const Gather& gather, const Stream& stream) {
  const int64_t across = ceil_div(gather.columns.count, kTile);
  with_element_type(gather.element_size, [&](auto type) {
    using T = decltype(type);
    launch(cuda_variant<Gather, Element<T>>, gather_kernel<T>,
           ceil_div(gather.rows.count, kTile) * across, dim3(kTile, kLines), stream, gather,
           static_cast<uint32_t>(across));
  });
}

}  // namespace ditfuse
