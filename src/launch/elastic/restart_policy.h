#pragma once

#include <optional>
#include <string>

namespace roundel::launch::elastic {

/// A run that failed.
struct Setback {
  /// A host stopped answering, so the command is not to blame.
  bool lost_host = false;
  bool stored_commit = false;
  /// What the rank at fault raised or exited with. Empty if something else ended it.
  std::string error{};
};

/// Decides how often a job starts again. Each question returns why it may not, if so, and counts
/// the restart otherwise.
class RestartPolicy {
 public:
  // These hold unless the user has set `max_restarts`, and leave out lost hosts.
  static constexpr int kFruitlessFailures = 3;
  static constexpr int kEqualFailures = 5;
  static constexpr int kFailures = 100;

  RestartPolicy(std::optional<int> max_restarts, std::optional<int> reset_limit)
      : max_restarts_(max_restarts), reset_limit_(reset_limit) {}

  std::optional<std::string> after_failure(const Setback& setback);
  std::optional<std::string> after_hand_over();

  [[nodiscard]] int restarts() const { return restarts_; }
  [[nodiscard]] bool has_reached_reset_limit() const { return restarts_ == reset_limit_; }

 private:
  std::optional<std::string> count_failure(const Setback& setback);
  std::optional<std::string> count_restart();

  std::optional<int> max_restarts_;
  std::optional<int> reset_limit_;
  int restarts_ = 0;
  int failures_ = 0;
  int fruitless_ = 0;
  int equal_ = 0;
  std::string last_error_;
};

}  // namespace roundel::launch::elastic
