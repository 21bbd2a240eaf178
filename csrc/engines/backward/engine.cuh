// The backward engine on CUDA.
#pragma once

#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/registers.h"
#include "engines/backward/plan.h"
#include "engines/backward/reduce_partials.h"
#include "engines/backward/row_group.cuh"

namespace ditfuse {

// A group with a thread layout of its own is constructed from the program.
template <class Group, class Program>
DITFUSE_DEVICE Group make_group([[maybe_unused]] const Program& program,
                                [[maybe_unused]] int64_t width) {
  if constexpr (std::is_constructible_v<Group, const Program&>) {
    return Group(program);
  } else {
    return Group(width);
  }
}

template <class Program, class Group, class Accumulators, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_kernel(Overlap overlap, const __grid_constant__ Program program,
                    const __grid_constant__ Pass pass, uint32_t groups) {
  const uint32_t number = blockIdx.x * blockDim.y + Group::number();
  auto group = make_group<Group>(program, pass.width);
  wait_for_previous_kernel(overlap);
  if (number < groups) process_items<Accumulators>(program, pass, group, number, groups);
}

// With nothing to sum, a group takes a single row as in a forward, and needs fewer registers.
template <class Program, class Group, int kRegisters>
__global__ void __maxnreg__(register_cap<Program>(kRegisters, kMaxBackwardThreads))
    frozen_kernel(Overlap overlap, RowPrefetch prefetch, uint32_t rows, int width,
                  const __grid_constant__ Program program) {
  const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  auto group = make_group<Group>(program, width);
  wait_for_previous_kernel(overlap);
  if (row >= rows) return;
  prefetch.issue(program, row, rows, width);
  program.backward_row(group, NoSink{}, row, program.choice(row), [](auto&&) {});
}

template <class Program>
struct Frozen {
  static std::string name() { return Program::name() + "/frozen"; }
};

template <class Group, int kRegisters, class Program>
void launch_frozen(const Program& program, const Pass& pass, int threads, const Stream& stream) {
  const uint32_t rows = pass.schedule.length;
  const int per_block = rows_per_block(threads);
  launch(cuda_variant<Frozen<Program>, typename Group::Tile>,
         frozen_kernel<Program, Group, kRegisters>, ceil_div(rows, per_block),
         dim3(threads, per_block), stream, RowPrefetch::of(program, rows, pass.width, stream), rows,
         static_cast<int>(pass.width), program);
}

// Launches `per_block` groups of `threads` threads in each block, and then ReducePartials. Returns
// false, without launching, if the running sums do not fit in shared memory.
template <class Group, class Accumulators, int kMaxThreads, class Program>
bool launch_pass(const Program& program, const PlannedPass& planned, int threads, int per_block,
                 const Stream& stream) {
  const auto kernel = backward_kernel<Program, Group, Accumulators, kMaxThreads>;
  Pass pass = planned.pass;
  Block block{dim3(threads, per_block)};
  block.shared_bytes = pass.sum_count * threads * per_block * Accumulators::kSharedBytesPerThread;
  const int64_t resident = resident_blocks(kernel, block);
  if (resident == 0) return false;
  constexpr bool kInSharedMemory = !std::is_same_v<Accumulators, ScratchAccumulators>;
  pass.split_for(resident * per_block, kInSharedMemory ? per_block : 1,
                 kInSharedMemory && Program::kTakesTurns);
  const int64_t groups = count_groups<Accumulators>(pass);
  launch(cuda_variant<Program, typename Group::Tile>, kernel, ceil_div(groups, per_block), block,
         stream, program, pass, static_cast<uint32_t>(groups));
  run_cuda(planned.reduce, pass.partial_rows(per_block), stream);
  return true;
}

// For a group that holds its row in registers. If the best block needs too much shared memory, a
// smaller one is tried; returns false if that does too.
template <class Group, class Program>
bool launch_packed_pass(const Program& program, const PlannedPass& planned, int threads,
                        const Stream& stream) {
  using Accumulators = SharedAccumulators<Group::Tile::kSize>;
  const auto with = [&](int per_block) {
    return launch_pass<Group, Accumulators, kMaxBackwardThreads>(program, planned, threads,
                                                                 per_block, stream);
  };
  return with(groups_per_block(threads)) || with(rows_per_block(threads));
}

// Takes any input. A group gets enough threads, at kCount elements each, to cover `elements` at
// once.
template <int kCount, class Program>
void launch_looping_pass(const Program& program, const PlannedPass& planned, int64_t elements,
                         const Stream& stream) {
  using Group = LoopingRowGroup<ElementTile<kCount>, PairReducer<false>>;
  const int64_t threads =
      std::min<int64_t>(round_threads(ceil_div(elements, kCount)), kMaxLoopingThreads);
  launch_pass<Group, ScratchAccumulators, kMaxLoopingThreads>(program, planned, threads,
                                                              rows_per_block(threads), stream);
}

// The engine's entry point. Each Specialized is a faster program for some of the packed passes. It
// is constructed from `program`, and has can_implement(program, pass). The first that applies is
// launched.
template <class... Specialized, class Program>
void launch_backward(const Program& program, const PlannedPass& planned, const Stream& stream) {
  const Pass& pass = planned.pass;
  const DType dtype = program.dtype();
  const int size = info(dtype).size;
  const bool packable = program.packable(kVectorBytes / size) && pass.writes_only(dtype);
  const RowPlan plan = plan_backward(pass.width, size, packable);
  const int threads = plan.threads_per_row;
  bool launched = false;
  with_packed_tile<2, 3>(dtype, plan.vectors_per_thread, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if (pass.is_frozen()) {
      launched = true;
      using Group = RegisterRowGroup<Tile, PairReducer<false, kHasWholeWarps<Tile>>>;
      return launch_frozen<Group, Program::max_frozen_registers(Tile::kVectors)>(program, pass,
                                                                                 threads, stream);
    }
    const auto run = [&](const auto& chosen) {
      using Group = BackwardRowGroup<Tile>;
      launched = launch_packed_pass<Group>(chosen, planned, threads, stream);
    };
    const bool specialized =
        ((Specialized::can_implement(program, pass) && (run(Specialized(program)), true)) || ...);
    if (!specialized) run(program);
  });
  if (!launched) launch_looping_pass<kLoopingElements>(program, planned, pass.width, stream);
}

}  // namespace ditfuse
