#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace roundel::recommender {

/// A linear warm-up, a plateau, and a quadratic decay to zero, where it stays.
struct Schedule {
  double base_rate = 0;
  std::int64_t warmup_steps = 0;
  std::int64_t decay_start_step = 0;
  std::int64_t decay_steps = 0;

  /// For the update that follows `step` others.
  [[nodiscard]] double rate(std::size_t step) const;
  /// The step from which the rate stays 0.
  [[nodiscard]] std::size_t end() const;
  /// Whether the rate is 0 from step `first` up to, and without, `last`.
  [[nodiscard]] bool is_zero(std::size_t first, std::size_t last) const;
  /// The cause and the remedy, in the words of the flags, for a step whose rate is 0.
  [[nodiscard]] std::string why_zero(std::size_t step) const;
};

/// Whether an evaluation follows batch `index` of an epoch, if `count` are spread over it.
bool is_evaluation_point(std::size_t index, std::size_t batches, std::size_t count);

}  // namespace roundel::recommender
