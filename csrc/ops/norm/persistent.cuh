// The modulated LayerNorm for many rows, where it returns FP8 or has float32 parameters. Each block
// strides through several rows.
//
// These forms read more bytes of parameters than they move through DRAM, and so are bound by
// instructions and by L1 unless the parameters stay in registers from row to row. The next row is
// loaded while this one is reduced. The bits are those of the other programs.
#pragma once

#include <numeric>

#include "ops/norm/specialized.cuh"

namespace ditfuse {

// RowReducer's arithmetic for a block of 2 to kWarps warps, with every address a constant. Each row
// needs a new one, and must make 2 to kCalls calls, whose barriers keep the rows' sums apart.
class PersistentReducer {
 public:
  using Total = float;
  static constexpr int kWarps = 8;

  // The slots of absent warps keep this zero, which is the identity of both Sum and Max.
  static DITFUSE_DEVICE void clear() {
    if (threadIdx.x < kCalls * kWarps) reinterpret_cast<float*>(slots())[threadIdx.x] = 0.0f;
    __syncthreads();
  }

  template <class Op>
  DITFUSE_DEVICE float reduce(Op op, float value) {
    static_assert(Op::kIdentity == 0.0f);
    float4* const results = slots() + 2 * calls_++;
    value = warp_reduce(op, value, kWarpSize);
    if (threadIdx.x % kWarpSize == 0)
      reinterpret_cast<float*>(results)[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return reduce_eight(op, results);
  }

 private:
  static constexpr int kCalls = 3;

  static DITFUSE_DEVICE float4* slots() {
    __shared__ float4 memory[kCalls * kWarps / 4];
    return memory;
  }

  int calls_ = 0;
};

template <class Output, class Tile, class Parameter>
struct PersistentNorm : SpecializedFusedNorm<Output, false, Tile, Parameter> {
  using Base = SpecializedFusedNorm<Output, false, Tile, Parameter>;
  using Base::Base;

  static std::string name() { return Base::name() + "/persistent"; }
  // The plain form is bound by DRAM, which is slower once the blocks have drifted apart. Its blocks
  // therefore take short runs of rows, and prefetch.
  static constexpr bool kOneWave = kIsFp8<Output>;
  // A vector takes 16 for the parameters in float32, 8 for this row and 4 for the next.
  static constexpr int kRegisters = 32 * (Tile::kVectors + 1);
};

template <class Tile, class Program>
__global__ void __maxnreg__(Program::kRegisters)
    persistent_norm_kernel(Overlap overlap, uint32_t sample_rows, uint32_t sample_blocks,
                           const __grid_constant__ Program program) {
  RegisterRowGroup<Tile, PersistentReducer> group(program.width);
  const Tile& tile = group.tile;
  const uint32_t sample = blockIdx.x / sample_blocks, end = (sample + 1) * sample_rows;
  uint32_t number = sample * sample_rows + blockIdx.x % sample_blocks;
  auto row = program.locate(number);
  const int64_t pitch = sample_blocks * program.x.row_stride;
  PersistentReducer::clear();
  wait_for_previous_kernel(overlap);
  auto xs = tile.load(row.x);
  tile.reload(row.scale, row.scales);
  tile.reload(row.shift, row.shifts);
  DITFUSE_DO_NOT_UNROLL
  for (; number < end; number += sample_blocks) {
    typename Tile::Values h;
    tile.each([&](int i) { h[i] = xs[i]; });
    row.x.data += pitch;
    if (number + sample_blocks < end) tile.reload(row.x, xs);
    if (!Program::kOneWave && threadIdx.x == 0 && number + 2 * sample_blocks < end)
      prefetch_columns_l2(row.x.offset(pitch), program.width);
    row.y = program.y.row(number);
    static_cast<PersistentReducer&>(group) = {};
    const auto sweep = [&](auto&& f) { f(tile, h); };
    program.store(group, row, sweep,
                  compute_norm_stats(group, program.constants, /*centered=*/true, sweep));
  }
}

// The length of the stretches of rows that lie at one pitch and share their parameters, or 0.
template <class Output>
int64_t rows_in_a_sample(const FusedNorm<Output>& norm) {
  if (norm.scale.rows.row_stride != 0 || norm.shift.rows.row_stride != 0) return 0;
  int64_t rows = norm.rows;
  for (const Operand* operand : {&norm.x, &norm.scale.rows, &norm.shift.rows}) {
    for (int j = 0; j < operand->outer_count; ++j)
      rows = std::gcd(rows, operand->outer_strides[j].period.value());
  }
  return rows;
}

// Returns false, without launching, if the call is not one for this kernel.
template <class Output>
bool launch_persistent_norm(const FusedNorm<Output>& norm, const Stream& stream) {
  // With fewer rows, a block's first load and last store cost more than the loop saves.
  constexpr int64_t kMinRowsPerBlock = 4;
  // The first spares small calls the query of occupancy, and the second keeps the wave nearly full.
  constexpr int64_t kMinElements = 1 << 23, kMinBlocksPerSample = 16;
  constexpr int64_t kShortRun = 8;
  constexpr int kSize = 2;
  if (norm.rows * norm.width < kMinElements || !norm.layer_norm ||
      info(norm.dtype()).size != kSize || !norm.packable(kVectorBytes / kSize))
    return false;
  const RowPlan plan = plan_row(norm.width, kSize, true, true);
  const int threads = plan.threads_per_row;
  const int64_t sample_rows = rows_in_a_sample(norm);
  if (threads <= kWarpSize || threads > PersistentReducer::kWarps * kWarpSize || sample_rows == 0)
    return false;
  // With four vectors a thread, an SM has the registers for only two blocks of five warps, and for
  // one of more. The plain form is faster in the general program if only one fits, and also if all
  // the rows have the same parameters.
  if (!kIsFp8<Output> && plan.vectors_per_thread == 4 &&
      (threads > 5 * kWarpSize || sample_rows == norm.rows))
    return false;
  bool launched = false;
  with_packed_tile<2, 3, 4>(norm.dtype(), plan.vectors_per_thread, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    const auto launch_for = [&](auto parameter) {
      using Program = PersistentNorm<Output, Tile, decltype(parameter)>;
      if (!Program::can_implement(norm)) return;
      const auto kernel = persistent_norm_kernel<Tile, Program>;
      const int64_t samples = norm.rows / sample_rows;
      int64_t blocks = resident_blocks(kernel, dim3(threads)) / samples;
      if (blocks < kMinBlocksPerSample || sample_rows < kMinRowsPerBlock * blocks) return;
      // Short runs need nearly two waves, or the last, mostly empty one costs more than they save.
      if (!Program::kOneWave && sample_rows >= (2 * kShortRun - 1) * blocks)
        blocks = sample_rows / kShortRun;
      launch(cuda_variant<Program, Tile>, kernel, samples * blocks, dim3(threads), stream,
             static_cast<uint32_t>(sample_rows), static_cast<uint32_t>(blocks), Program(norm));
      launched = true;
    };
    if constexpr (sizeof(typename Tile::Element) == kSize) {
      launch_for(float{});
      if constexpr (kIsFp8<Output>) launch_for(typename Tile::Element{});
    }
  });
  return launched;
}

}  // namespace ditfuse
