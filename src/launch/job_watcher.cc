#include "launch/job_watcher.h"

#include <sys/wait.h>

#include <algorithm>
#include <tuple>

#include <fmt/core.h>

#include "launch/capture.h"
#include "launch/network.h"

namespace roundel::launch {

void JobWatcher::record_exit(int rank, int wait_status, const std::string& host) {
  if (wait_status == 0 || outcome_known_ || interrupt() != 0) return;
  failures_.push_back({
      .rank = rank,
      .exit_code = exit_code(wait_status),
      .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0,
      .exited_at = Clock::now(),
      .last_stderr = output_.last_stderr(rank),
      .host = host,
  });
}

void JobWatcher::record_fault(const std::string& reason) {
  if (fault_.empty() && !outcome_known_ && interrupt() == 0) fault_ = reason;
}

bool JobWatcher::has_failed() const {
  return !failures_.empty() || !fault_.empty() || interrupt() != 0;
}

void JobWatcher::settle(const std::function<bool()>& all_gone) {
  wait_until(Clock::now() + kSettlingTime, [&] {
    return all_gone() || interrupt() != 0 || !std::ranges::all_of(failures_, may_be_consequence);
  });
  outcome_known_ = true;
}

Outcome JobWatcher::report() {
  output_.drain();
  const bool flushed = flush();
  if (!flushed) say("roundel: dropping output that nobody reads");
  for (const std::string& loss : output_.losses()) say("roundel: " + loss);
  if (!fault_.empty()) say("roundel: " + fault_);
  Outcome outcome{.interrupt = interrupt(), .error = fault_};
  if (!failures_.empty()) {
    const Failure& cause = first_cause(failures_);
    outcome.culprit = {.rank = cause.rank,
                       .host = cause.host.empty() ? local_hostname() : cause.host,
                       .cause = describe(cause)};
  }
  if (options_.output.passes_bad_usage && !failures_.empty() &&
      first_cause(failures_).exit_code == kBadUsage) {
    flush(kSettlingTime);
    outcome.status = kBadUsage;
    return outcome;
  }
  if (!failures_.empty()) {
    const Failure& cause = first_cause(failures_);
    for (const Failure& failure : failures_) {
      if (&failure == &cause) continue;
      say(fmt::format("roundel: rank {} also failed, with status {}", failure.rank,
                      failure.exit_code));
    }
    say(describe(cause));
  } else if (interrupt() != 0) {
    say(fmt::format("roundel: the job was stopped by {}", signal_name(interrupt())));
  }
  flush(flushed ? kGracePeriod : kSettlingTime);
  outcome.status = has_failed() || !output_.losses().empty() ? kFailure : kSuccess;
  return outcome;
}

// Waits for the readers of our output. Once the job has failed, gives up if they take nothing for
// as long as `patience`.
bool JobWatcher::flush(Clock::duration patience) {
  wait_until({}, [&] { return output_.backlog() == 0 || has_failed(); });
  while (const std::size_t before = output_.backlog()) {
    wait_until(Clock::now() + patience, [&] { return output_.backlog() == 0 || is_orphaned(); });
    if (output_.backlog() == before) return false;
  }
  handle_events(Clock::now());  // Collects the error of the last write.
  return true;
}

Outcome watch_guarded(const std::function<Outcome(const SignalQueue&)>& body) {
  open_missing_standard_streams();
  const FileDescriptor verdict = make_memory_file();
  const SavedSignalMask mask;
  const int status = run_guarded([&](const SignalQueue& signals) {
    Outcome outcome;
    try {
      outcome = body(signals);
    } catch (const std::exception& error) {
      ProcessTree::signal_all(SIGKILL);
      outcome = {.status = report_error(error), .error = error.what()};
    }
    std::ignore = write_all(verdict.get(), encode_outcome(outcome));
    return outcome.status;
  });
  Outcome outcome = decode_outcome(contents(verdict))
                        .value_or(Outcome{.status = static_cast<ExitStatus>(status)});
  if (const int late = mask.discard_pending(); outcome.interrupt == 0) outcome.interrupt = late;
  return outcome;
}

}  // namespace roundel::launch
