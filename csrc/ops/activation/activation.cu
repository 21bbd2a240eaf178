#include "ops/activation/activation.h"

#include "engines/elementwise/engine.cuh"

namespace ditfuse {

namespace {

// In 16 bits the exact GELU is bound by instructions, and a second vector halves those that a
// thread spends on its addresses. Returns false, without launching, for any other call.
bool launch_exact_gelu(const ActivationProgram<false>& program, const Stream& stream) {
  if (program.kind != ActivationKind::kGeluExact || program.b.present()) return false;
  bool launched = false;
  with_packed_tile<2>(program.dtype(), 2, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if constexpr (sizeof(typename Tile::Element) == 2) {
      launched = program.packable(Tile::kSize / Tile::kVectors);
      if (launched) launch_elementwise_kernel<Tile>(program, stream);
    }
  });
  return launched;
}

}  // namespace

void run_cuda(const Activation& op, const Stream& stream) {
  if (launch_exact_gelu({op}, stream)) return;
  with_constant(op.b.present(),
                [&](auto gated) { launch_elementwise(ActivationProgram<gated>{op}, stream); });
}

void run_cuda(const ActivationBackward& op, const Stream& stream) {
  with_constant(op.b.present(), [&](auto gated) {
    launch_elementwise(ActivationBackwardProgram<gated>{op}, stream);
  });
}

}  // namespace ditfuse
