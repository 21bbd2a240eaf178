// The kernels for dense rows on processors with AVX2. A general program makes one pass over its
// tile for each stage, whereas these take every stage in one loop. They must give that program's
// bits.
//
// Each returns false, having done nothing, if it cannot take the call.
#pragma once

#include "common/cpu.h"
#include "common/variant.h"

namespace ditfuse {

struct Activation;
struct ActivationBackward;
struct BiasResidual;
struct ChannelGradientSums;
struct ChannelMoments;
struct ChannelRmsNorm;
struct GatedResidual;
struct GatedResidualBackward;
struct GroupNormInputGradient;
struct GroupNormOutput;
struct NormBackward;
struct PlannedPass;
struct Rope;
struct RopeBackward;
template <class Output>
struct RmsNorm;
template <class Output>
struct FusedNorm;

namespace avx2 {

bool run(const Activation& op);
bool run(const ActivationBackward& op);
bool run(const BiasResidual& op);
bool run(const ChannelGradientSums& op);
bool run(const ChannelMoments& op);
bool run(const ChannelRmsNorm& norm);
bool run(const GatedResidual& op);
bool run(const GatedResidualBackward& op, const PlannedPass& pass);
bool run(const GroupNormInputGradient& op);
bool run(const GroupNormOutput& op);
bool run(const NormBackward& op, const PlannedPass& pass);
bool run(const Rope& rope);
bool run(const RopeBackward& op, const PlannedPass& pass);
template <class Output>
bool run(const RmsNorm<Output>& norm);
template <class Output>
bool run(const FusedNorm<Output>& norm);

}  // namespace avx2

// Tries the AVX2 kernel, whose launches count as those of the Program that it stands in for.
template <class Program, class... Arguments>
bool try_avx2([[maybe_unused]] const Arguments&... arguments) {
#ifdef __x86_64__
  if (cpu_has_avx2() && avx2::run(arguments...)) {
    cpu_variant<Program>.count_launch();
    return true;
  }
#endif
  return false;
}

}  // namespace ditfuse
