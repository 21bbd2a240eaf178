// A specialized program for the backward of a norm across contiguous heads that share their tables,
// as in Wan. A token is then a row like any norm's, and takes that norm's thread layout. It needs
// a third fewer instructions than the program in backward.cu, which addresses each head by itself.
#pragma once

#include "engines/backward/engine.cuh"
#include "ops/rope/thread.cuh"

namespace ditfuse {

template <class Tile>
struct SpecializedRopeBackward {
  using Thread = RopeThread<typename Tile::Element, /*kInterleaved=*/true>;
  static_assert(Tile::kSize == Tile::kVectors * kChannelsPerThread);

  RopeSettings rope;
  RopeTables tables;
  NormConstants constants;
  Divisor by_threads_per_head;
  PitchedRows x, grad, grad_x;
  Operand weight;

  // The call must already suit RopeThread.
  static bool can_implement(const RopeBackward& op, int threads) {
    const RopeSide& side = op.side;
    const auto is_one_row = [&](const HeadOperand& operand) {
      return operand.tokens.outer_count == 0 &&
             operand.head_stride == op.head_size * operand.tokens.column_stride;
    };
    // A thread's vectors must hold the same channels of their heads.
    const bool same_channels = threads * kChannelsPerThread % op.head_size == 0;
    return side.across_heads && holds_neighbours(op) && same_channels && op.cos.head_stride == 0 &&
           side.weight.present() && side.weight.tokens.is_vectorizable(kChannelsPerThread) &&
           is_one_row(side.weight) && is_one_row(side.x) && is_one_row(op.grad) &&
           (!side.out.present() || is_one_row(side.out));
  }

  explicit SpecializedRopeBackward(const RopeBackward& op)
      : rope(op),
        tables(RopeTables::of(op)),
        constants(op.side.constants),
        by_threads_per_head(Divisor::of(op.head_size / kChannelsPerThread)),
        x(PitchedRows::of(op.side.x.tokens)),
        grad(PitchedRows::of(op.grad.tokens)),
        grad_x(PitchedRows::of(op.side.out.tokens)),
        weight(op.side.weight.tokens) {}

  static std::string name() { return RopeBackward::name() + "/specialized"; }
  static constexpr bool kTakesIndex = false, kTakesTurns = false;
  DITFUSE_DEVICE int choice(uint32_t) const { return 0; }

  // h, u and g are as in a norm's backward, where g has already been rotated back.
  template <class Group, class Sink, class WithNext>
  DITFUSE_DEVICE void backward_row(Group& group, const Sink& sink, uint32_t row, int,
                                   const WithNext& with_next) const {
    const Tile& tile = group.tile;
    const uint32_t heads_before = by_threads_per_head.divide(threadIdx.x);
    const Thread thread(rope, threadIdx.x - heads_before * (rope.head_size / kChannelsPerThread));
    const auto inputs = group.take(row, x, grad);
    const auto &xs = inputs.first, &incoming = inputs.second;
    typename Thread::Channels cos = {}, sin = {};
    if (thread.rotates()) thread.read_tables(rope.cos.tokens.row(row), tables, cos, sin);
    Thread::transpose(sin);

    typename Tile::Values h, u, g;
    DITFUSE_UNROLL
    for (int first = 0; first < Tile::kSize; first += kChannelsPerThread) {
      typename Thread::Channels head;
      Thread::each([&](int i) { head[i] = incoming[first + i]; });
      if (thread.rotates()) Thread::rotate_pairs(head, cos, sin);
      Thread::each([&](int i) { g[first + i] = head[i]; });
    }
    sink.add(kBiasSlot, tile, g);
    tile.load_parameter(weight.first_row(), [&](const auto& weights) {
      tile.each([&](int i) { u[i] = g[i] * weights[i]; });
    });
    tile.each([&](int i) { h[i] = xs[i]; });
    const uint32_t next = group.load_ahead(row, with_next, x, grad);
    // Only sm_90 has the registers for this prefetch.
    if (kSpareRegisters == 0 && thread.rotates())
      thread.prefetch_tables_l2(rope.cos.tokens.row(next), tables);

    const NormGradStats grad_stats = compute_norm_grad_stats(
        group, constants, rope.norm == Rope::Norm::kLayer, [&](auto&& f) { f(tile, h, u); });
    tile.each([&](int i) {
      h[i] = grad_stats.forward.normalize(h[i]);
      u[i] = grad_stats.input_gradient(h[i], u[i]);
    });
    if (grad_x.present()) tile.store(grad_x.row(row), u);
    sink.add(kWeightSlot, tile, h, g);
  }
};

// Returns false, without launching, if the call is not one for this program.
inline bool launch_specialized(const Backward<RopeBackward>& job, const Stream& stream) {
  const DType dtype = job.op.side.x.tokens.dtype;
  const RowPlan plan = plan_backward(job.pass.width, float_size(dtype), true);
  bool launched = false;
  with_packed_tile<2, 3>(dtype, plan.vectors_per_thread, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if constexpr (sizeof(typename Tile::Element) == 2) {
      using Program = SpecializedRopeBackward<Tile>;
      launched = Program::can_implement(job.op, plan.threads_per_row) &&
                 launch_packed_pass<BackwardRowGroup<Tile>>(Program(job.op), job,
                                                            plan.threads_per_row, stream);
    }
  });
  return launched;
}

}  // namespace ditfuse
