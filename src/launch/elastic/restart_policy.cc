#include "launch/elastic/restart_policy.h"

#include <cctype>

#include <fmt/core.h>

namespace roundel::launch::elastic {
namespace {

/// An error stays the same one when a step, a time or a process id in it changes.
std::string without_digits(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return text;
}

}  // namespace

std::optional<std::string> RestartPolicy::after_failure(const Setback& setback) {
  if (max_restarts_) {
    if (failures_++ == *max_restarts_) {
      return fmt::format("--max-restarts {} has been reached", *max_restarts_);
    }
  } else if (const auto reason = count_failure(setback)) {
    return *reason + "; fix the cause, or allow more with --max-restarts";
  }
  return count_restart();
}

std::optional<std::string> RestartPolicy::after_hand_over() {
  fruitless_ = 0;
  last_error_.clear();
  return count_restart();
}

std::optional<std::string> RestartPolicy::count_failure(const Setback& setback) {
  if (setback.stored_commit) fruitless_ = 0;
  if (setback.lost_host) return std::nullopt;
  const std::string error = without_digits(setback.error);
  equal_ = !error.empty() && error == last_error_ ? equal_ + 1 : 1;
  last_error_ = error;
  if (!setback.stored_commit && ++fruitless_ == kFruitlessFailures) {
    return fmt::format("{} runs in a row have failed before storing a commit", fruitless_);
  }
  if (equal_ == kEqualFailures) {
    return fmt::format("{} runs in a row have failed with the same error", equal_);
  }
  if (++failures_ == kFailures) return fmt::format("{} runs have failed", failures_);
  return std::nullopt;
}

std::optional<std::string> RestartPolicy::count_restart() {
  if (has_reached_reset_limit()) return fmt::format("--reset-limit {} has been reached", restarts_);
  ++restarts_;
  return std::nullopt;
}

}  // namespace roundel::launch::elastic
