#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <vector>

namespace roundel::watch {

/// The ranks that are a power of two away from `rank`, either way round. Each rank listens to these
/// for signs of life, and passes verdicts on to them, which so reach all in log₂ `size` steps.
std::vector<int> neighbours_of(int rank, int size);

/// Who has left the job, and for how long each neighbour has been silent.
class Heartbeats {
 public:
  using Duration = std::chrono::nanoseconds;

  Heartbeats(int rank, int size);

  void heard(int rank);
  void left(int rank);
  /// Takes another rank's word that all below `rank` have left.
  void all_left_below(int rank);
  [[nodiscard]] bool has_left(int rank) const { return left_[rank]; }
  /// The lowest rank that is not known to have left. Its stall detector serves the job.
  [[nodiscard]] int lowest_present() const { return lowest_present_; }

  /// Lets time pass, and returns a neighbour that has now been silent for `limit`.
  std::optional<int> age(Duration elapsed, Duration limit);

 private:
  int rank_;
  int lowest_present_ = 0;
  std::vector<bool> left_;
  std::map<int, Duration> silences_;
};

}  // namespace roundel::watch
