// The modulated LayerNorm for many rows, where it returns FP8 or has float32 parameters. Each block
// strides through several rows.
//
// These forms read more bytes of parameters than they move through DRAM, and so are bound by
// instructions and by L1 unless the parameters stay in registers or shared memory from row to row.
// The next row is loaded while this one is reduced. The bits are those of the other programs.
#pragma once

#include <numeric>

#include "ops/norm/persistent_programs.cuh"

namespace ditfuse {

// RowReducer's arithmetic for a block of 2 to kWarps warps, with every address a constant. Each row
// needs a new one, and must make 2 to kCalls calls, whose barriers keep the rows' sums apart.
template <int kWarps>
class PersistentReducer {
 public:
  using Total = float;
  static_assert(kWarps == 8 || kWarps == 16);

  // The slots of absent warps keep this zero, which is the identity of both Sum and Max.
  static DITFUSE_DEVICE void clear() {
    if (threadIdx.x < kCalls * kWarps) reinterpret_cast<float*>(slots())[threadIdx.x] = 0.0f;
    __syncthreads();
  }

  template <class Op>
  DITFUSE_DEVICE float reduce(Op op, float value) {
    static_assert(Op::kIdentity == 0.0f);
    float4* const results = slots() + kWarps / 4 * calls_++;
    value = warp_reduce(op, value, kWarpSize);
    if (threadIdx.x % kWarpSize == 0)
      reinterpret_cast<float*>(results)[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    const float total = reduce_eight(op, results);
    return kWarps == 8 ? total : op(total, reduce_eight(op, results + 2));
  }

 private:
  static constexpr int kCalls = 3;

  static DITFUSE_DEVICE float4* slots() {
    __shared__ float4 memory[kCalls * kWarps / 4];
    return memory;
  }

  int calls_ = 0;
};

template <class Tile, class Program>
__global__ void __maxnreg__(Program::kRegisters)
    persistent_norm_kernel(Overlap overlap, uint32_t sample_rows, uint32_t sample_blocks,
                           const __grid_constant__ Program program) {
  using Reducer = PersistentReducer<Program::kMaxWarps>;
  RegisterRowGroup<Tile, Reducer> group(program.width);
  const Tile& tile = group.tile;
  const uint32_t sample = blockIdx.x / sample_blocks, end = (sample + 1) * sample_rows;
  uint32_t number = sample * sample_rows + blockIdx.x % sample_blocks;
  auto row = program.locate(number);
  const int64_t pitch = sample_blocks * program.x.row_stride;
  Reducer::clear();
  wait_for_previous_kernel(overlap);
  auto xs = tile.load(row.x);
  program.load_parameters(tile, row);
  DITFUSE_DO_NOT_UNROLL
  for (; number < end; number += sample_blocks) {
    typename Tile::Values h;
    tile.each([&](int i) { h[i] = xs[i]; });
    // The compiler would convert the row later, and keep a packed copy of it until then.
    tile.each([&](int i) { asm volatile("" : "+f"(h[i])); });
    row.x.data += pitch;
    if (number + sample_blocks < end) tile.reload(row.x, xs);
    if (Program::kPrefetches && threadIdx.x == 0 && number + 2 * sample_blocks < end)
      prefetch_columns_l2(row.x.offset(pitch), program.width);
    row.y = program.y.row(number);
    static_cast<Reducer&>(group) = {};
    const auto sweep = [&](auto&& f) { f(tile, h); };
    program.store(group, row, sweep,
                  compute_norm_stats(group, program.constants, /*centered=*/true, sweep));
  }
}

// The rows in each of the Samples, or 0 if every row has its own parameters.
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

template <class Tile, class Program, class Norm>
bool launch_persistent_program(const Norm& norm, const Samples& samples, int threads,
                               const Stream& stream) {
  if (threads > Program::kMaxWarps * kWarpSize || !Program::can_implement(norm)) return false;
  const auto kernel = persistent_norm_kernel<Tile, Program>;
  Block block{dim3(threads)};
  block.shared_bytes = Program::shared_bytes(threads);
  const int resident = resident_blocks(kernel, block);
  const int64_t blocks = resident == 0 ? 0 : Program::blocks_for_each(samples, resident);
  if (blocks == 0) return false;
  launch(cuda_variant<Program, Tile>, kernel, samples.count * blocks, block, stream,
         static_cast<uint32_t>(samples.rows), static_cast<uint32_t>(blocks), Program(norm));
  return true;
}

// Returns false, without launching, if the call is not one for this kernel.
template <class Output>
bool launch_persistent_norm(const FusedNorm<Output>& norm, const Stream& stream) {
  constexpr int64_t kMinElements = 1 << 23;  // which spares small calls the query of occupancy
  constexpr int kSize = 2;
  if (norm.rows * norm.width < kMinElements || !norm.layer_norm ||
      info(norm.dtype()).size != kSize || !norm.packable(kVectorBytes / kSize))
    return false;
  const RowPlan plan = plan_row(norm.width, kSize, true, true);
  const int threads = plan.threads_per_row;
  const int64_t sample_rows = rows_in_a_sample(norm);
  if (threads <= kWarpSize || sample_rows == 0) return false;
  const Samples samples{norm.rows / sample_rows, sample_rows};
  bool launched = false;
  with_packed_tile<2, 3, 4>(norm.dtype(), plan.vectors_per_thread, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    using Element = typename Tile::Element;
    if constexpr (sizeof(Element) == kSize) {
      using InRegisters = RegisterParameterNorm<Output, Tile, float>;
      if constexpr (kIsFp8<Output>) {
        launched = launch_persistent_program<Tile, InRegisters>(norm, samples, threads, stream) ||
                   launch_persistent_program<Tile, RegisterParameterNorm<Output, Tile, Element>>(
                       norm, samples, threads, stream);
      } else {
        if constexpr (Tile::kVectors < 4)
          launched = launch_persistent_program<Tile, InRegisters>(norm, samples, threads, stream);
        if constexpr (Tile::kVectors > 2) {
          if (Tile::kVectors == 4 || threads > InRegisters::kMaxWarps * kWarpSize)
            launched = launch_persistent_program<Tile, SharedParameterNorm<Tile>>(norm, samples,
                                                                                  threads, stream);
        }
      }
    }
  });
  return launched;
}

}  // namespace ditfuse
