#pragma once

#include <cstddef>
#include <limits>

namespace roundel::recommender {

/// The mean time of a step. It is told of steps alone, so evaluations and saves do not count.
class StepTimer {
 public:
  explicit StepTimer(std::size_t window) : window_(window) {}

  void add(double seconds) {
    total_ += seconds;
    ++steps_;
    if (steps_ == 1) first_ = total_;
    if (steps_ == 2 * window_) warm_up_ = total_;
    if (steps_ % window_ == 0) whole_windows_ = total_;
  }

  /// Over the whole windows after the first two. A shorter run leaves out just its first step.
  [[nodiscard]] double mean() const {
    if (steps_ >= 3 * window_) {
      const std::size_t counted = steps_ - steps_ % window_ - 2 * window_;
      return (whole_windows_ - warm_up_) / static_cast<double>(counted);
    }
    if (steps_ > 1) return (total_ - first_) / static_cast<double>(steps_ - 1);
    return steps_ == 1 ? total_ : std::numeric_limits<double>::quiet_NaN();
  }

  /// Over the steps since the last call, of which there must be one.
  double lap() {
    const double seconds = (total_ - lap_total_) / static_cast<double>(steps_ - lap_steps_);
    lap_total_ = total_;
    lap_steps_ = steps_;
    return seconds;
  }

 private:
  std::size_t window_;
  std::size_t steps_ = 0;
  std::size_t lap_steps_ = 0;
  // The time so far, and what it was at earlier moments.
  double total_ = 0;
  double first_ = 0;
  double warm_up_ = 0;
  double whole_windows_ = 0;
  double lap_total_ = 0;
};

}  // namespace roundel::recommender
