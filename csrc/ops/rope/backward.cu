#include "backward/engine.cuh"
#include "ops/rope/backward_packed.cuh"

namespace ditfuse {
namespace {

template <class T, bool kInterleaved, bool kAcrossHeads>
bool launch_packed(const Backward<RopeBackward>& job, const Stream& stream) {
  using Program = PackedRopeBackward<T, kInterleaved, kAcrossHeads>;
  const RopeBackward& rope = job.parameters;
  const int64_t head_lanes = rope.head_size / kChannelsPerThread;
  const int64_t groups = ceil_div(rope.side.heads, Program::kHeads);
  const int64_t lanes = round_lanes(head_lanes * (kAcrossHeads ? groups : 1));
  if (lanes > (kAcrossHeads ? kMaxWalkLanes : kWarp)) return false;
  // Rounding the lanes up may have made room for more groups, each of fewer heads.
  const int64_t group_heads =
      kAcrossHeads ? ceil_div(rope.side.heads, lanes / head_lanes) : Program::kHeads;
  const Program program{rope,
                        RopeTables::of(rope),
                        static_cast<uint32_t>(groups),
                        static_cast<int>(group_heads),
                        Divisor::of(groups),
                        Divisor::of(head_lanes)};
  // The walk was planned over heads, and goes over groups of them.
  Pass pass = job.pass;
  if (!kAcrossHeads) pass.walk.length = rope.side.tokens * groups;
  using Team = RopeTeam<typename Program::Tile>;
  if constexpr (!kAcrossHeads) {
    if (pass.is_frozen()) {
      launch_frozen<Team, Program::kFrozenRegisters>(program, pass, lanes, stream);
      return true;
    }
  }
  return launch_held_walk<Team>(program, pass, job.totals, lanes, stream);
}

}  // namespace

void run_cuda(const Backward<RopeBackward>& job, const Stream& stream) {
  const RopeBackward& rope = job.parameters;
  const RopeSide& side = rope.side;
  bool launched = false;
  if (suits_rope_threads(rope, side, {&rope.grad.tokens, &side.x.tokens, &side.out.tokens})) {
    with_rope_thread(rope, side, [&](auto type, auto interleaved, auto across_heads) {
      launched = launch_packed<decltype(type), interleaved, across_heads>(job, stream);
    });
  }
  if (launched) return;
  launch_looping_walk<2>(GeneralRopeBackward{rope, {}}, job.pass, job.totals,
                         ceil_div(rope.head_size, 2), stream);
}

}  // namespace ditfuse
