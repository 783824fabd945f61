#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/report.h"

namespace roundel::launch {

/// Why a rank failed.
struct Failure {
  int rank = 0;
  /// As in "KeyError: 'label'" or "it was killed by SIGKILL".
  std::string cause;
  /// 128 plus the signal, if one killed it. Absent if it had not exited.
  std::optional<int> exit_code{};
};

/// Finds the first rank to fail, from what the ranks report and how they exit.
///
/// The order of exits is not enough: a rank's connections close before it has finished exiting, and
/// the peers that notice may overtake it.
class Blame {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit Blame(int ranks) : ranks_(ranks) {}

  void record_exit(int rank, int wait_status, Time now, std::optional<Time> last_stderr = {});
  /// Ignores a report that names a rank which the job does not have.
  void record_report(const Report& report, Time now);

  /// Whether the job must end.
  [[nodiscard]] bool has_failure() const { return has_failure_; }
  /// Whether later news is unlikely to change or add to the first of `failures()`.
  [[nodiscard]] bool is_settled() const;
  /// Whether that rank cannot be expected to answer.
  [[nodiscard]] bool has_silent_rank() const { return !accusations_.empty(); }
  /// The first to fail, if it has not exited but is on its way to.
  [[nodiscard]] std::optional<int> leaving_rank() const;
  /// The first one, and then the others that are not known to follow from another.
  [[nodiscard]] std::vector<Failure> failures() const;

 private:
  struct Exit {
    int wait_status;
    Time at;
    std::optional<Time> last_stderr;
  };
  struct Heard {
    Report report;
    Time at;
  };
  struct Rank {
    std::optional<Exit> exit;
    std::optional<Heard> failure;
    std::optional<Heard> loss;
    int inits_begun = 0;
    int inits_ended = 0;

    [[nodiscard]] bool has_failed() const { return failure || (exit && exit->wait_status != 0); }
    /// Right even if one of the two reports was dropped.
    [[nodiscard]] int inits() const { return std::max(inits_begun, inits_ended); }
    [[nodiscard]] bool exited_with_one() const;
    [[nodiscard]] Time failed_at() const;
  };

  /// Fails those that wait in an `init` which a rank has gone without entering.
  void fail_stranded_ranks(Time now);
  [[nodiscard]] std::optional<int> explained_by(int rank) const;
  [[nodiscard]] bool saw_ordinary_end(int dependent, int rank) const;
  [[nodiscard]] Failure silent_failure() const;
  /// `dependent` is a rank that failed for want of this one, or else this one.
  [[nodiscard]] Failure describe(int rank, int dependent) const;

  std::vector<Rank> ranks_;
  std::vector<Report> accusations_;
  std::set<int> in_init_;
  /// Of the ranks that have exited, the one that entered `init` least often.
  std::optional<int> earliest_leaver_;
  bool has_failure_ = false;
};

}  // namespace roundel::launch
