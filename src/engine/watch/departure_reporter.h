#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <string_view>

#include "core/report.h"
#include "roundel/config.h"
#include "transport/departure.h"

namespace roundel::watch {

/// Tells the launcher what this rank knows, and words its departure for the other ranks, so that
/// both name the first failure and not one that followed from it. Any thread may call.
class DepartureReporter {
 public:
  explicit DepartureReporter(const Config& config) : config_(config) {}

  void report_loss(Departure loss);
  /// Of a rank that has left one process set. It is to blame if the job then fails.
  void report_leaver(Departure leaving) const;
  void report_verdict(const Departure& verdict) const;
  void report_summary(const Report& summary) const;
  [[nodiscard]] Departure report_failure(std::string_view cause);
  /// For a rank that shuts down without a failure of its own.
  [[nodiscard]] Departure departure();

 private:
  using Clock = std::chrono::steady_clock;

  /// Fills in the sender, and numbers the ranks as the launcher does.
  void send(Report report) const;
  std::optional<Departure> recent_loss();

  const Config& config_;
  std::mutex mutex_;
  std::optional<Departure> loss_;
  Clock::time_point lost_at_;
};

}  // namespace roundel::watch
