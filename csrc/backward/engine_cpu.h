// The backward engine on the CPU: a team is one thread.
#pragma once

#include "backward/engine.h"
#include "backward/totals.h"
#include "row/engine_cpu.h"

namespace ditfuse {

template <int kColumns>
struct CpuWalker : CpuTeam<kColumns> {
  Pair<float> sum(Pair<float> totals) const { return totals; }
  bool leads() const { return true; }
  void synchronize() const {}
};

template <int kColumns, class Program>
void run_backward(const Program& program, Pass pass, const Totals& totals) {
  // Not the number of threads, on which the sums' bits would then depend.
  constexpr int64_t kTeams = 128;
  cpu_variant<Program>.count_launch();
  const int64_t rows = int64_t{pass.walk.segments} * pass.walk.length;
  // With nothing to sum, a team for each row lets a thread read memory in order.
  pass.cut_for(pass.sum_count > 0 ? kTeams : rows);
  const int64_t teams = teams_for<ScratchStore>(pass);
  parallel_for(teams, ceil_div(rows, teams) * pass.width, [&](int64_t number) {
    CpuWalker<kColumns> team;
    walk_items<ScratchStore>(program, pass, team, static_cast<uint32_t>(number),
                             static_cast<uint32_t>(teams));
  });
  add_up_cpu(totals, pass.walk.items());
}

}  // namespace ditfuse
