// Assigns the parameters' gradients to as few passes as their shapes allow. The shapes that models
// use need only one.
#pragma once

#include <functional>
#include <stdexcept>

#include "common/layout.h"
#include "engines/backward/reduce_partials.h"

namespace ditfuse {

// A shape that no pass can handle. The message starts with the parameter's name.
struct UnsupportedShape : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class PassPlanner {
 public:
  // Returns contiguous float32 memory of that shape, which must last until the passes are launched.
  using Allocate = std::function<Layout(Axes shape)>;

  PassPlanner(int64_t rows, int64_t width) : rows_(rows), width_(width) {}

  // `gradient` is contiguous, and `broadcast` is the same tensor broadcast over the activation.
  // `choices` is 0 unless an index chooses among its rows. Returns the gradient's row count, which
  // the caller must refuse if it is above kMaxRows.
  int64_t add(const char* name, int slot, const Layout& gradient, const Layout& broadcast,
              int64_t choices);

  // `writes_activations` asks for a pass even if no parameter needs one.
  std::vector<PlannedPass> plan(bool writes_activations, const Allocate& allocate);

 private:
  // Adjacent axes of the activation that the parameter either has too (kept), or is broadcast
  // along.
  struct AxisRun {
    int64_t size;
    bool kept;

    bool operator==(const AxisRun& other) const { return size == other.size && kept == other.kept; }
  };

  struct Parameter {
    const char* name;
    int slot;
    PitchedRows gradient;
    int64_t choices;
    bool scalar;  // one value a row
    std::vector<AxisRun> runs{};

    int64_t product(bool kept) const;
    int64_t segments() const { return product(true); }
    int64_t segment_length() const { return product(false); }
    int64_t rows() const { return segments() * std::max<int64_t>(choices, 1); }
    // Whether each segment is a range of consecutive rows of the activation.
    bool is_consecutive() const { return runs.size() < 2 || (runs.size() == 2 && runs[0].kept); }
  };

  PlannedPass start(const Parameter* finest) const;
  static bool can_join(const PlannedPass& planned, const Parameter& finest,
                       const Parameter& parameter);
  void join(PlannedPass& planned, const Parameter& parameter, const Allocate& allocate) const;

  int64_t rows_;
  int64_t width_;
  std::vector<Parameter> parameters_;
};

}  // namespace ditfuse
