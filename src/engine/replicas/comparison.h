#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/dtype.h"

namespace roundel::replicas {

/// A model's variables, as a manifest lists them; see ReplicaCheck::report. It views that text.
struct Manifest {
  struct Variable {
    DType dtype;
    std::size_t elements;
    std::string_view name;
  };

  /// Throws UsageError if the text is malformed.
  explicit Manifest(std::string_view text);

  std::vector<Variable> variables;
  std::size_t block = 0;
  std::size_t blocks = 0;
};

struct Replica {
  int rank;
  std::span<const float> sketches;
};

/// Tells drift from rounding, for one model.
///
/// Unlike processors round an update differently, and those differences add up. So a block's gap
/// may widen a little from one comparison to the next, up to a limit.
class Comparison {
 public:
  struct Finding {
    /// Names the variable that differs most, and the ranks. Empty if rounding explains all.
    std::optional<std::string> drift;
    bool rounding = false;
  };

  /// `rounds_differently` says that these ranks have been seen to, in any model. If this one has no
  /// past, it may then have gaps up to the limit from the start.
  Finding compare(const Manifest& manifest, std::span<const Replica> replicas,
                  bool rounds_differently);
  void note_identical() { has_past_ = true; }

 private:
  struct Block {
    /// The widest that was put down to rounding.
    float gap = 0;
    /// The norm at its greatest: a weight that passes through zero keeps its rounding errors.
    float scale = 0;
    /// The last norm, if there was no gradient.
    std::optional<float> idle_norm{};
    bool is_statistic = false;

    /// Whether it keeps changing without a gradient.
    bool track_idleness(std::span<const Replica> replicas, std::size_t index);
  };

  std::vector<Block> blocks_;
  bool has_past_ = false;
};

}  // namespace roundel::replicas
