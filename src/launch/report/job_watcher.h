#pragma once

#include <string>
#include <vector>

#include "launch/report/blame.h"
#include "launch/report/output.h"
#include "launch/report/summary.h"
#include "launch/supervisor.h"
#include "launch/watcher.h"

namespace roundel::launch {

/// What supervising a whole job takes, wherever its ranks run: their output, and the verdict.
class JobWatcher : public Watcher {
 protected:
  JobWatcher(const SignalQueue& signals, const Supervision& options, Words host_of_rank);

  std::vector<pollfd> poll_entries() override { return output_.poll_entries(); }
  void on_ready(std::span<const pollfd> entries) override {
    output_.forward(entries, Clock::now());
  }
  void say(std::string_view line) override { output_.say(line); }

  void record_exit(int rank, int wait_status);
  void record_report(const Report& report);
  /// Fails the job for a reason that is no rank's. The first such reason stands.
  void record_fault(const std::string& reason);
  [[nodiscard]] bool has_failed() const;
  [[nodiscard]] const Blame& blame() const { return blame_; }

  /// Waits a moment for a failure that would explain those seen so far. Exits after that are the
  /// launcher's doing, and are not recorded, but for that of `leaving_rank`.
  void settle(const std::function<bool()>& all_gone);
  /// The rank at fault, if it had not exited by then. An interpreter may need a second to, and its
  /// status is worth having, so it should not be told to stop.
  [[nodiscard]] std::optional<int> leaving_rank() const { return leaving_rank_; }
  /// Waits for ranks that have been told to stop: briefly after a failure, and for the grace period
  /// after a signal. If that is not enough, says that they will be killed and returns false.
  bool await_end(const std::function<bool()>& all_gone);
  /// Whether the job is ending because somebody asked for that.
  [[nodiscard]] virtual bool owes_grace() const { return interrupt() != 0; }
  /// Sends the rest of the output, and says why the job failed if it did.
  Outcome report();

  Output& output() { return output_; }
  Words& host_of_rank() { return host_of_rank_; }
  [[nodiscard]] const Words& host_of_rank() const { return host_of_rank_; }

 private:
  [[nodiscard]] bool is_listening() const { return !outcome_known_ && interrupt() == 0; }
  void name_failures(const std::vector<Failure>& failures);
  bool flush(Clock::duration patience = kPatience);

  const Supervision& options_;
  Words host_of_rank_;
  Output output_;
  Blame blame_;
  Summary summary_;
  std::string fault_;
  std::optional<int> leaving_rank_;
  bool outcome_known_ = false;
};

/// Runs `body` under `run_guarded`. An error kills the job and is reported.
Outcome watch_guarded(const std::function<Outcome(const SignalQueue&)>& body);

}  // namespace roundel::launch
