// The backward on CUDA, for calls with a norm. As in the forward, a thread of the packed program
// holds the same channels of several heads. The engine's "row" is a whole token if the norm is
// across heads, and otherwise one head group of a token.
#include "engines/backward/engine.cuh"
#include "ops/rope/specialized_backward.cuh"
#include "ops/rope/thread.cuh"

namespace ditfuse {
namespace {

// Half as many as in the forward, because a thread holds both the input and its gradient.
constexpr DITFUSE_HOST_DEVICE int backward_heads_per_thread(int element_size) {
  return 8 / element_size;
}

// The columns of the weight's gradient that a thread accumulates, with as much of the tile
// interface as the engine needs to write them out.
template <class T, bool kInterleaved, bool kAcrossHeads>
struct RopeTile {
  static constexpr int kHeads = backward_heads_per_thread(sizeof(T));
  static constexpr int kSize = kChannelsPerThread * (kAcrossHeads ? kHeads : 1);
  using Values = Floats<kSize>;

  RopeThread<T, kInterleaved> thread;
  int first_head;
  int live_heads;
  int head_size;

  static std::string name() { return packed_rope_name<T>(kInterleaved, kAcrossHeads); }

  // The engine calls this only for a parameter with one value a row, which a weight never is.
  template <class F>
  DITFUSE_DEVICE float reduce(Sum, F&&) const {
    return 0.0f;
  }

  DITFUSE_DEVICE void store_gradient(const Span& sums, const Values& values) const {
    DITFUSE_UNROLL
    for (int h = 0; h < kSize / kChannelsPerThread; ++h) {
      if (h >= live_heads) break;
      thread.write_floats(sums.from((first_head + h) * head_size).data,
                          values.values + h * kChannelsPerThread);
    }
  }
};

template <class TileType>
struct RopeRowGroup : PairReducer<true> {
  using Tile = TileType;
  Tile tile;

  template <class Program>
  DITFUSE_DEVICE explicit RopeRowGroup(const Program& program) : tile(program.make_tile()) {}

  DITFUSE_DEVICE Pair<float> sum(Pair<float> pair) {
    return Tile::kSize == kChannelsPerThread ? sum_in_warp(pair) : PairReducer::sum(pair);
  }

  template <class F>
  DITFUSE_DEVICE void each_tile(int64_t, F&& f) const {
    f(tile);
  }
};

template <class T, bool kInterleaved, bool kAcrossHeads>
struct PackedRopeBackward : RopeBackward {
  using Tile = RopeTile<T, kInterleaved, kAcrossHeads>;
  using Thread = RopeThread<T, kInterleaved>;
  using Channels = typename Thread::Channels;
  static constexpr int kHeads = Tile::kHeads;

  RopeTables tables;
  uint32_t head_groups;
  int heads_per_group;  // at most kHeads, and fewer only with kAcrossHeads
  Divisor by_head_groups;
  Divisor by_threads_per_head;

  DITFUSE_DEVICE Tile make_tile() const {
    const int head_group = kAcrossHeads ? by_threads_per_head.divide(threadIdx.x) : 0;
    const int rank = threadIdx.x - head_group * (head_size / kChannelsPerThread);
    const int first_head = head_group * heads_per_group;
    const int heads = rank * kChannelsPerThread < head_size ? side.heads - first_head : 0;
    return {Thread(*this, rank), first_head, min(heads, heads_per_group), head_size};
  }

  // A head group is too few bytes to be worth a bulk prefetch.
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input(F&&) const {}

  template <class Group>
  DITFUSE_DEVICE void prefetch_row_l2(const Group& group, uint32_t row) const {
    const Place place = locate(group.tile, row);
    for (const HeadOperand* operand : {&grad, &side.x}) {
      const char* from = group.tile.thread.within(operand->at(place.token, place.first_head));
      DITFUSE_UNROLL
      for (int h = 0; h < kHeads; ++h, from += operand->head_stride) {
        if (h < place.live_heads) group.tile.thread.prefetch_l2(from);
      }
    }
    // Only sm_90 has the registers to prefetch the tables too.
    if (kSpareRegisters == 0 && group.tile.thread.rotates() && place.live_heads > 0) {
      group.tile.thread.prefetch_tables_l2(cos.at(place.token, place.first_head), tables);
    }
  }

  template <class Group, class Sink, class WithNext>
  DITFUSE_DEVICE void backward_row(Group& group, const Sink& sink, uint32_t row, int,
                                   const WithNext& with_next) const {
    const Thread& thread = group.tile.thread;
    const Place place = locate(group.tile, row);
    typename Thread::Head incoming[kHeads], inputs[kHeads];
    load_heads(thread, grad, place, incoming);
    load_heads(thread, side.x, place, inputs);

    Channels cos = {}, sin = {}, weight = {{1, 1, 1, 1, 1, 1, 1, 1}};
    const auto read_tables = [&](int h) {
      if (!thread.rotates() || h >= place.live_heads) return;
      thread.read_tables(this->cos.at(place.token, place.first_head + h), tables, cos, sin);
    };
    const auto read_weight = [&](int h) {
      if (!side.weight.present() || h >= place.live_heads) return;
      thread.read_channels(side.weight.of_head(place.first_head + h), weight);
    };
    // These loads are issued before any head is used, so that all the latencies overlap.
    read_tables(0);
    if (!kAcrossHeads) read_weight(0);

    const auto unrotated = [&](int h) {
      if (h > 0 && this->cos.head_stride != 0) read_tables(h);
      Channels g;
      Thread::each([&](int i) { g[i] = incoming[h][i]; });
      Channels transposed = sin;
      Thread::transpose(transposed);
      if (thread.rotates()) Thread::rotate_pairs(g, cos, transposed);
      return g;
    };
    const auto weighted = [&](int h, Channels g) {
      if (kAcrossHeads) read_weight(h);
      Thread::each([&](int i) { g[i] *= weight[i]; });
      return g;
    };
    const auto compute_grad_stats = [&](auto&& sweep) {
      return compute_norm_grad_stats(group, side.constants, norm == Norm::kLayer, sweep);
    };
    char* to =
        side.out.present() ? thread.within(side.out.at(place.token, place.first_head)) : nullptr;
    // Stores a head's gradient, and leaves its normalised input in n.
    const auto finish = [&](int h, const NormGradStats& grad_stats, Channels u, Channels& n) {
      Thread::each([&](int i) {
        n[i] = grad_stats.forward.normalize(inputs[h][i]);
        u[i] = grad_stats.input_gradient(n[i], u[i]);
      });
      if (to && h < place.live_heads) thread.store(to + h * side.out.head_stride, u);
    };

    typename Tile::Values weight_terms = {}, bias_terms = {};
    if constexpr (kAcrossHeads) {
      Channels g[kHeads] = {};
      each_head([&](int h) { g[h] = unrotated(h); });
      const NormGradStats grad_stats = compute_grad_stats([&](auto&& f) {
        each_head([&](int h) {
          f(HeadTile{h < place.live_heads}, inputs[h], weighted(h, g[h]));
          inputs[h].keep_packed();
        });
      });
      // With interleaved pairs, only sm_90 has the registers for this prefetch.
      if constexpr (kSpareRegisters == 0 || !kInterleaved)
        with_next([&](uint32_t next) { prefetch_row_l2(group, next); });
      DITFUSE_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        Thread::each([&](int i) { bias_terms[h * kChannelsPerThread + i] = g[h][i]; });
      }
      sink.template emit<kBiasSlot>(group.tile, row, bias_terms);
      each_head([&](int h) {
        Channels n;
        finish(h, grad_stats, weighted(h, g[h]), n);
        Thread::each([&](int i) { weight_terms[h * kChannelsPerThread + i] = g[h][i] * n[i]; });
      });
    } else {
      // Only sm_90 has the registers for this prefetch.
      if constexpr (kSpareRegisters == 0)
        with_next([&](uint32_t next) { prefetch_row_l2(group, next); });
      DITFUSE_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        if (place.first_head + h >= side.heads) break;
        const Channels g = unrotated(h), u = weighted(h, g);
        const NormGradStats grad_stats =
            compute_grad_stats([&](auto&& f) { f(HeadTile{h < place.live_heads}, inputs[h], u); });
        Channels n;
        finish(h, grad_stats, u, n);
        Thread::each([&](int i) {
          weight_terms[i] = fmaf(g[i], n[i], weight_terms[i]);
          bias_terms[i] += g[i];
        });
      }
      sink.template emit<kBiasSlot>(group.tile, row, bias_terms);
    }
    sink.template emit<kWeightSlot>(group.tile, row, weight_terms);
  }

 private:
  struct Place {
    uint32_t token;
    int first_head;
    int live_heads;  // may be negative
  };

  // Calls f for each of the heads that a thread can hold, but skips the last if no thread of the
  // block has one.
  template <class F>
  DITFUSE_DEVICE void each_head(F&& f) const {
    DITFUSE_UNROLL
    for (int h = 0; h < kHeads - 1; ++h) f(h);
    if (heads_per_group == kHeads) f(kHeads - 1);
  }

  DITFUSE_DEVICE Place locate(const Tile& tile, uint32_t row) const {
    if constexpr (kAcrossHeads) {
      return {row, tile.first_head, tile.live_heads};
    } else {
      const uint32_t token = by_head_groups.divide(row);
      const int first_head = (row - token * head_groups) * kHeads;
      return {token, first_head, min(side.heads - first_head, tile.live_heads)};
    }
  }

  static DITFUSE_DEVICE void load_heads(const Thread& thread, const HeadOperand& operand,
                                        const Place& place, typename Thread::Head* heads) {
    // Streaming loads are for interleaved pairs only. Otherwise a thread's two loads can fall in
    // the same sector, when half a head is not a multiple of 32 bytes, and the second should hit
    // L1.
    constexpr Caching kCaching = kInterleaved ? Caching::kStreaming : Caching::kDefault;
    const char* from = thread.within(operand.at(place.token, place.first_head));
    DITFUSE_UNROLL
    for (int h = 0; h < kHeads; ++h, from += operand.head_stride) {
      if (h < place.live_heads) thread.template load<kCaching>(from, heads[h]);
    }
  }
};

// Returns false, without launching, if a row needs too many threads or too much shared memory.
template <class T, bool kInterleaved, bool kAcrossHeads>
bool launch_packed(const Backward<RopeBackward>& job, const Stream& stream) {
  using Program = PackedRopeBackward<T, kInterleaved, kAcrossHeads>;
  const RopeBackward& rope = job.op;
  const int64_t threads_per_head = rope.head_size / kChannelsPerThread;
  const int64_t head_groups = ceil_div(rope.side.heads, Program::kHeads);
  const int64_t threads = round_threads(threads_per_head * (kAcrossHeads ? head_groups : 1));
  if (threads > (kAcrossHeads ? kMaxBackwardThreads : kWarpSize)) return false;
  // Rounding the thread count up may have made room for more head groups, with fewer heads in each.
  const int64_t heads_per_group =
      kAcrossHeads ? ceil_div(rope.side.heads, threads / threads_per_head) : Program::kHeads;
  const Program program{rope,
                        RopeTables::of(rope),
                        static_cast<uint32_t>(head_groups),
                        static_cast<int>(heads_per_group),
                        Divisor::of(head_groups),
                        Divisor::of(threads_per_head)};
  // The pass was planned with one row for each head, but this program takes a head group at a time.
  PlannedPass planned = job;
  if (!kAcrossHeads) planned.pass.schedule.length = rope.side.tokens * head_groups;
  using Group = RopeRowGroup<typename Program::Tile>;
  if constexpr (!kAcrossHeads) {
    if (planned.pass.is_frozen()) {
      constexpr int kRegisters = kInterleaved ? 96 : 128;
      launch_frozen<Group, kRegisters>(program, planned.pass, threads, stream);
      return true;
    }
  }
  return launch_packed_pass<Group>(program, planned, threads, stream);
}

}  // namespace

void run_cuda(const Backward<RopeBackward>& job, const Stream& stream) {
  const RopeBackward& rope = job.op;
  const RopeSide& side = rope.side;
  bool launched = false;
  if (suits_rope_threads(rope, side, {&rope.grad.tokens, &side.x.tokens, &side.out.tokens})) {
    if (launch_specialized(job, stream)) return;
    with_rope_thread(rope, side, [&](auto type, auto interleaved, auto across_heads) {
      launched = launch_packed<decltype(type), interleaved, across_heads>(job, stream);
    });
  }
  if (launched) return;
  launch_looping_pass<2>(GeneralRopeBackward{rope}, job, ceil_div(rope.head_size, 2), stream);
}

}  // namespace ditfuse
