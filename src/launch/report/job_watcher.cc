#include "launch/report/job_watcher.h"

#include <sys/wait.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "launch/capture.h"

namespace roundel::launch {
namespace {

constexpr std::size_t kMostFailuresNamed = 5;

}  // namespace

JobWatcher::JobWatcher(const SignalQueue& signals, const Supervision& options, Words host_of_rank)
    : Watcher(signals),
      options_(options),
      host_of_rank_(std::move(host_of_rank)),
      output_(options.output, static_cast<int>(host_of_rank_.size())),
      blame_(static_cast<int>(host_of_rank_.size())) {}

void JobWatcher::record_exit(int rank, int wait_status) {
  if (is_listening() || (rank == leaving_rank_ && WIFEXITED(wait_status))) {
    blame_.record_exit(rank, wait_status, Clock::now(), output_.last_stderr(rank));
  }
}

void JobWatcher::record_report(const Report& report) {
  if (report.rank < 0 || report.rank >= std::ssize(host_of_rank_)) return;
  if (report.kind == Report::Kind::kSummary) {
    summary_.record(report);
  } else if (is_listening()) {
    blame_.record_report(report, Clock::now());
  }
}

void JobWatcher::record_fault(const std::string& reason) {
  if (fault_.empty() && is_listening()) fault_ = reason;
}

bool JobWatcher::has_failed() const {
  return blame_.has_failure() || !fault_.empty() || interrupt() != 0;
}

void JobWatcher::settle(const std::function<bool()>& all_gone) {
  wait_until(Clock::now() + kSettlingTime, [&] {
    return all_gone() || interrupt() != 0 || (has_failed() && !blame_.has_failure()) ||
           blame_.is_settled();
  });
  outcome_known_ = true;
  if (interrupt() == 0) leaving_rank_ = blame_.leaving_rank();
}

// A scheduler signals all processes at once, so the launcher's signal may come just after a rank
// has died of its own. Whether grace is owed is therefore asked late.
bool JobWatcher::await_end(const std::function<bool()>& all_gone) {
  const auto start = Clock::now();
  const auto is_over = [&] { return all_gone() || is_hurried(); };
  std::chrono::milliseconds limit = kTimeAfterFailure;
  if (owes_grace()) limit = std::min(limit, options_.grace_period);
  if (!wait_until(start + limit, is_over) && owes_grace() && limit < options_.grace_period) {
    limit = options_.grace_period;
    say(fmt::format("roundel: the ranks have {} s to finish; another Ctrl-C kills them",
                    seconds_of(limit)));
    wait_until(start + limit, is_over);
  }
  if (all_gone()) return true;
  announce_killing(limit);
  return false;
}

Outcome JobWatcher::report() {
  output_.drain();
  const bool flushed = flush();
  if (!flushed) say("roundel: dropping output that nobody reads");
  if (options_.prints_summary && !summary_.is_empty()) {
    for (const std::string& line : summary_.lines(host_of_rank_)) say(line);
  } else if (options_.prints_summary && !has_failed()) {
    say("roundel: there is no summary: no rank called init() and ended normally");
  }
  for (const std::string& loss : output_.losses()) say("roundel: " + loss);
  if (!fault_.empty()) say("roundel: " + fault_);

  Outcome outcome{.interrupt = interrupt(), .error = fault_};
  bool is_bad_usage = false;
  if (const std::vector<Failure> failures = blame_.failures(); !failures.empty()) {
    const Failure& first = failures.front();
    const int code = first.exit_code.value_or(0);
    outcome.culprit = {.rank = first.rank,
                       .host = host_of_rank_[first.rank],
                       .cause = first.cause,
                       .exit_code = code};
    is_bad_usage = options_.output.passes_bad_usage && code == kBadUsage;
    if (!is_bad_usage && (code == 0 || code != options_.output.quiet_status))
      name_failures(failures);
  } else if (interrupt() != 0) {
    say(fmt::format("roundel: the job was stopped by {}", signal_name(interrupt())));
  }
  flush(flushed ? kPatience : kSettlingTime);
  if (has_failed() || !output_.losses().empty())
    outcome.status = is_bad_usage ? kBadUsage : kFailure;
  return outcome;
}

void JobWatcher::name_failures(const std::vector<Failure>& failures) {
  const std::size_t named = std::min(failures.size(), kMostFailuresNamed);
  for (const Failure& other : std::span(failures).first(named).subspan(1)) {
    say(fmt::format("roundel: rank {} on {} also failed: {}", other.rank, host_of_rank_[other.rank],
                    other.cause));
  }
  if (named < failures.size()) say(fmt::format("roundel: so did {} more", failures.size() - named));
  const Failure& first = failures.front();
  if (const int code = first.exit_code.value_or(0); code != 0) {
    say(fmt::format("Process {} exit with status code {}.", first.rank, code));  // Horovod's line.
  }
  say(fmt::format("roundel: rank {} on {} failed first: {}", first.rank, host_of_rank_[first.rank],
                  first.cause));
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
