#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "engine/watch/status.h"
#include "roundel/config.h"
#include "transport/departure.h"

namespace roundel::watch {

/// Such as "0-3, 7", with at most a few runs. `ranks` is ascending.
std::string list_ranks(const std::vector<int>& ranks);

/// Tells slow ranks from deadlocked ones, by the statuses of all ranks whose operations are late.
class StallDetector {
 public:
  using Clock = std::chrono::steady_clock;
  /// A set's ranks; none if it has been removed.
  using Members = std::function<std::vector<int>(int set)>;

  struct Findings {
    /// Each is given once.
    std::vector<std::string> warnings;
    /// Why the job must end.
    std::optional<Departure> verdict;
  };

  /// Late ranks send a status once in each `period`.
  StallDetector(const Config& config, Members members, Clock::duration period)
      : config_(config), members_(std::move(members)), period_(period) {}

  void hear(int rank, Status status, Clock::time_point now);
  Findings review(Clock::time_point now);

 private:
  struct Heard {
    Status status;
    Clock::time_point at;
  };

  /// The most ranks, each at least as blocked as `least`, of which every one needs another of them
  /// to submit something before any of its own operations can end.
  [[nodiscard]] std::vector<int> find_knot(Activity least) const;
  [[nodiscard]] std::vector<std::string> describe_waits(const std::vector<int>& knot) const;
  void review_deadlock(Clock::time_point now, Findings& findings);
  /// Whether one of a rank's sends and receives may end, though the ranks of `knot` submit nothing.
  [[nodiscard]] bool may_meet_peer(int rank, const Backlog& own,
                                   const std::vector<int>& knot) const;
  /// By scope: the backlog that has waited longest. Forgets the warnings about what has ended.
  std::map<Backlog::Scope, const Backlog*> find_latest();
  void review_delays(Findings& findings);
  [[nodiscard]] std::vector<int> missing_from(const Backlog& late) const;
  [[nodiscard]] std::string name_missing(const Backlog& late, const std::vector<int>& ranks) const;

  const Config& config_;
  Members members_;
  Clock::duration period_;
  std::map<int, Heard> heard_;

  /// Identifies the knot and the operations that it waits for.
  std::vector<std::uint64_t> knot_;
  Clock::time_point knot_since_;
  bool knot_reported_ = false;
  /// By scope: the operation whose delay has been reported.
  std::map<Backlog::Scope, std::uint64_t> warned_;
};

}  // namespace roundel::watch
