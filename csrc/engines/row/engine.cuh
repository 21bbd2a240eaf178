// The row engine on CUDA.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/registers.h"
#include "engines/row/engine.h"
#include "engines/row/plan.h"
#include "engines/row/row_group.cuh"

namespace ditfuse {

template <class Group, class Program>
DITFUSE_DEVICE Group make_group([[maybe_unused]] const Program& program, int width) {
  if constexpr (std::is_constructible_v<Group, int, int>) {
    return Group(width, program.seam);
  } else {
    return Group(width);
  }
}

// Registers are capped because the compiler would otherwise use so many that too few rows fit on an
// SM to keep memory busy.
template <class Program, class Group, int kRegisters, int kMaxThreads>
__global__ void __maxnreg__(register_cap<Program>(kRegisters, kMaxThreads))
    row_kernel(Overlap overlap, RowPrefetch prefetch, const __grid_constant__ Program program) {
  const uint32_t number = blockIdx.x * blockDim.y + threadIdx.y;
  const bool has_row = number < program.rows;
  const int width = has_row ? program.width : 0;
  const auto row = program.locate(has_row ? number : 0);
  Group group = make_group<Group>(program, width);
  wait_for_previous_kernel(overlap);
  prefetch.issue(program, number, program.rows, program.width);
  process_row(program, group, row, width);
  finish_l1_prefetches();
}

// Returns false, without launching, if the group keeps its row in shared memory and the card has
// too little. `shared_words` is for one thread.
template <class Group, int kRegisters, int kMaxThreads, class Program>
bool launch_row_kernel(const Program& program, int threads, int shared_words,
                       const Stream& stream) {
  const auto kernel = row_kernel<Program, Group, kRegisters, kMaxThreads>;
  const int rows = std::is_base_of_v<PairedRowReducer, Group> ? PairedRowReducer::kRows
                                                              : rows_per_block(threads);
  Block block{dim3(threads, rows)};
  block.shared_bytes = threads * rows * shared_words * sizeof(uint32_t);
  if (needs_opt_in(block) && resident_blocks(kernel, block) == 0) return false;
  RowPrefetch prefetch = RowPrefetch::of(program, program.rows, program.width, stream);
  // A block that loops along its row gains more from prefetching the rest of that row.
  const bool loops = Group::kRoundsRow && program.width > threads * Group::Tile::kSize;
  if (loops && prefetch.distance < program.rows) prefetch.distance = 0;
  launch(cuda_variant<Program, typename Group::Tile>, kernel, ceil_div(program.rows, rows), block,
         stream, prefetch, program);
  return true;
}

template <class Tile>
inline constexpr int kPackedThreads = max_threads_per_row(Tile::kVectors, Tile::kSize);

template <class Program, class Tile>
inline constexpr int kPackedRegisters =
    limit_registers(Program::max_registers(Tile::kVectors), kPackedThreads<Tile>);

template <class Program>
void launch_unpacked_rows(const Program& program, const RowPlan& plan, const Stream& stream) {
  // An unpacked element fills a whole register, so these kernels get the register limit of a thread
  // with four vectors.
  constexpr int kWanted = Program::max_registers(4);
  const auto launch_in_registers = [&](auto elements) {
    using Wide = RegisterRowGroup<ElementTile<elements, kWarpSize>>;
    using Narrow = RegisterRowGroup<ElementTile<elements, kNarrowGroupSize>>;
    return plan.group_size == kWarpSize ? launch_row_kernel<Wide, kWanted, kMaxDenseThreads>(
                                              program, plan.threads_per_row, 0, stream)
                                        : launch_row_kernel<Narrow, kWanted, kMaxDenseThreads>(
                                              program, plan.threads_per_row, 0, stream);
  };
  const auto launch_dense = [&] {
    if (plan.elements_per_thread == kFewerDenseElements)
      return launch_in_registers(std::integral_constant<int, kFewerDenseElements>{});
    const int iterations =
        static_cast<int>(ceil_div(program.width, plan.threads_per_row * kDenseElements));
    if (iterations == 1) return launch_in_registers(std::integral_constant<int, kDenseElements>{});
    return launch_row_kernel<SharedMemoryRowGroup<kDenseElements>, kWanted * 3 / 2,
                             kMaxSharedMemoryThreads>(program, plan.threads_per_row,
                                                      iterations * kDenseElements, stream);
  };
  if (plan.group_size != 0 && launch_dense()) return;
  launch_row_kernel<LoopingRowGroup<ElementTile<kLoopingElements>>, 2 * kWanted,
                    kMaxLoopingThreads>(program, plan_looping(program.width).threads_per_row, 0,
                                        stream);
}

// The entry point for a program that has a seam, and that rounds the values of its prologue to the
// activations' dtype. A thread takes kVectors vectors in each step along a packed row.
template <int kVectors, class Program>
void launch_rounded_rows(const Program& program, const Stream& stream) {
  const DType dtype = program.dtype();
  const int size = info(dtype).size, per_vector = kVectorBytes / size;
  bool launched = false;
  if (program.packable(per_vector) && program.width <= kMaxSharedMemoryWidth) {
    const int threads = plan_rounded_row(program.seam / per_vector,
                                         (program.width - program.seam) / per_vector, kVectors);
    const int words = static_cast<int>(ceil_div(program.width * size, threads * sizeof(uint32_t)));
    with_packed_tile<kVectors>(dtype, kVectors, [&](auto* tile) {
      using Group = RoundedRowGroup<std::remove_pointer_t<decltype(tile)>>;
      launched = launch_row_kernel<Group, Program::max_registers(kVectors), kMaxRoundedThreads>(
          program, threads, words, stream);
    });
  }
  if (launched) return;
  if (program.seam == 0) {
    return launch_unpacked_rows(program, plan_row(program.width, size, false, program.packable(1)),
                                stream);
  }
  launch_row_kernel<JoinedRowGroup<JoinedTile<kLoopingElements>>, 2 * Program::max_registers(4),
                    kMaxLoopingThreads>(program, plan_looping(program.width).threads_per_row, 0,
                                        stream);
}

template <class Program>
struct PairedRows : Program {
  static std::string name() { return Program::name() + "/paired"; }
};

// A card starts only about one block in 1.2 ns, and an H200 reads and writes a row of up to 2.5 KB
// in less time than that. So where such rows have two warps each, two of them share a block.
// Returns false, without launching, for any other rows.
template <class Tile, int kRegisters, class Program>
bool launch_paired_rows([[maybe_unused]] const Program& program, [[maybe_unused]] int threads,
                        [[maybe_unused]] const Stream& stream) {
  if constexpr (Program::kPairsRows && sizeof(typename Tile::Element) == 2 && Tile::kVectors < 4) {
    constexpr int kMaxWidth = 1280, kMinRows = 1024;
    using Group = RegisterRowGroup<Tile, PairedRowReducer>;
    return threads == Group::kThreadsPerRow && program.width <= kMaxWidth &&
           program.rows >= kMinRows &&
           launch_row_kernel<Group, kRegisters, Group::kRows * Group::kThreadsPerRow>(
               PairedRows<Program>{program}, threads, 0, stream);
  } else {
    return false;
  }
}

// Returns false, without launching, if Specialized cannot take this call. It is void where the op
// has no specialized program for this tile.
template <class Specialized, class Tile, class Program>
bool launch_specialized_rows([[maybe_unused]] const Program& program, [[maybe_unused]] int threads,
                             [[maybe_unused]] const Stream& stream) {
  if constexpr (std::is_void_v<Specialized>) {
    return false;
  } else {
    constexpr int kRegisters = kPackedRegisters<Specialized, Tile>;
    // The largest blocks are left to the general program, because they allow no spare registers.
    constexpr int kMaxThreads = std::min(kPackedThreads<Tile>, kMaxSpecializedThreads);
    // A specialized program uses more registers. Take it only if an SM still holds as many rows as
    // with the general program, or at least kEnoughRowsPerSm.
    const auto rows_per_sm = [&](int max_registers) {
      return std::min(kRegistersPerSm / (threads * max_registers), Specialized::kEnoughRowsPerSm);
    };
    if (threads > kMaxThreads || !Specialized::can_implement(program) ||
        rows_per_sm(kRegisters) < rows_per_sm(kPackedRegisters<Program, Tile>))
      return false;
    const Specialized specialized(program);
    return launch_paired_rows<Tile, kRegisters>(specialized, threads, stream) ||
           launch_row_kernel<RegisterRowGroup<Tile>, kRegisters, kMaxThreads>(specialized, threads,
                                                                              0, stream);
  }
}

// The engine's entry point. Each Specialized<Tile> is a faster program for some of the packed
// calls. It is constructed from `program`, has can_implement(program), and must give the same bits.
// The first that applies is launched. It sets kPairsRows to allow launch_paired_rows.
template <template <class> class... Specialized, class Program>
void launch_rows(const Program& program, const Stream& stream) {
  const DType dtype = program.dtype();
  const int size = info(dtype).size;
  const bool packable = program.packable(kVectorBytes / size);
  const RowPlan plan = plan_row(program.width, size, packable, packable || program.packable(1));
  if (plan.vectors_per_thread == 0) return launch_unpacked_rows(program, plan, stream);
  with_packed_tile<2, 3, 4>(dtype, plan.vectors_per_thread, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if ((launch_specialized_rows<Specialized<Tile>, Tile>(program, plan.threads_per_row, stream) ||
         ...))
      return;
    launch_row_kernel<RegisterRowGroup<Tile>, kPackedRegisters<Program, Tile>,
                      kPackedThreads<Tile>>(program, plan.threads_per_row, Tile::kPrefetchWords,
                                            stream);
  });
}

}  // namespace ditfuse
