#pragma once

#include <string>
#include <vector>

#include "launch/blame.h"
#include "launch/output.h"
#include "launch/supervisor.h"
#include "launch/watcher.h"

namespace roundel::launch {

/// What supervising a whole job takes, wherever its ranks run: their output, and the verdict.
class JobWatcher : public Watcher {
 protected:
  JobWatcher(const SignalQueue& signals, const Supervision& options, int ranks)
      : Watcher(signals), options_(options), output_(options.output, ranks) {}

  std::vector<pollfd> poll_entries() override { return output_.poll_entries(); }
  void on_ready(std::span<const pollfd> entries) override {
    output_.forward(entries, Clock::now());
  }
  void say(std::string_view line) override { output_.say(line); }

  /// `host` is empty for a job on this one alone.
  void record_exit(int rank, int wait_status, const std::string& host = {});
  /// Fails the job for a reason that is no rank's. The first such reason stands.
  void record_fault(const std::string& reason);
  [[nodiscard]] bool has_failed() const;
  [[nodiscard]] bool has_failed_rank() const { return !failures_.empty(); }

  /// Waits a moment for a failure that would explain those seen so far. Exits after that are the
  /// launcher's doing, and are not recorded.
  void settle(const std::function<bool()>& all_gone);
  /// Sends the rest of the output, and says why the job failed if it did.
  Outcome report();

  [[nodiscard]] std::chrono::milliseconds grace_period() const {
    return interrupt() != 0 ? options_.grace_period : kGracePeriod;
  }
  Output& output() { return output_; }

 private:
  bool flush(Clock::duration patience = kGracePeriod);

  const Supervision& options_;
  Output output_;
  std::vector<Failure> failures_;
  std::string fault_;
  bool outcome_known_ = false;
};

/// Runs `body` under `run_guarded`. An error kills the job and is reported.
Outcome watch_guarded(const std::function<Outcome(const SignalQueue&)>& body);

}  // namespace roundel::launch
