// Sines and cosines of t * scale * max_period^(-column / (half - shift)). The angle is formed and
// reduced in float64, so the error stays near 2^-23 however large t is.
#pragma once

#include <string>

#include "common/math.h"
#include "common/stream.h"
#include "common/tile.h"

namespace ditfuse {

struct TimestepEmbedding {
  // A frequency costs more than a sine, so a thread keeps its frequencies for a group of timesteps.
  int64_t rows;   // of groups
  int64_t width;  // frequencies
  uint32_t group;
  uint32_t timesteps;
  double first_frequency;  // in turns for each unit of t
  double octaves_per_column;
  Operand t, sines, cosines;
  Operand padding;  // the zero column of an odd dim

  static std::string name() { return "timestep_embedding"; }
  bool packable(int count) const { return ditfuse::packable(count, width, {&sines, &cosines}); }
  DITFUSE_SHARED uint32_t locate(uint32_t row_group) const { return row_group; }

  DITFUSE_SHARED double timestep(uint32_t row) const {
    const char* const address = t.row(row).data;
    if (t.dtype <= DType::kFloat32) return load_float(address, t.dtype);
    if (t.dtype == DType::kFloat64) return load<double>(address);
    return load_integer<double>(address, t.dtype);
  }

  template <class Tile>
  DITFUSE_SHARED void operator()(const Tile& tile, uint32_t row_group) const {
    double frequencies[Tile::kSize];
    tile.each([&](int i) {
      const auto column = static_cast<double>(tile.column(i));
      frequencies[i] = first_frequency * exp2(column * octaves_per_column);
    });
    const uint32_t begin = row_group * group;
    const uint32_t end = begin + group < timesteps ? begin + group : timesteps;
    for (uint32_t row = begin; row < end; ++row) {
      const double time = timestep(row);
      typename Tile::Values sine, cosine;
      tile.each([&](int i) {
        const SineCosine both = sine_cosine(time * frequencies[i]);
        sine[i] = both.sine;
        cosine[i] = both.cosine;
      });
      tile.store(sines.row(row), sine);
      tile.store(cosines.row(row), cosine);
      if (padding.present() && tile.column(0) == 0) {
        store_float(padding.row(row).data, padding.dtype, 0.0f);
      }
    }
  }
};

void run_cpu(const TimestepEmbedding& op);
void run_cuda(const TimestepEmbedding& op, const Stream& stream);

}  // namespace ditfuse
