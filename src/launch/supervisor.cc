#include "launch/supervisor.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <map>
#include <optional>
#include <tuple>

#include <fmt/format.h>

#include "launch/blame.h"
#include "launch/signals.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

using Clock = std::chrono::steady_clock;
using Deadline = std::optional<Clock::time_point>;

/// From the request to stop until SIGKILL. Also the patience with anything else that is stuck.
constexpr std::chrono::seconds kGracePeriod{5};
/// For processes that are about to exit anyway: the rank whose failure caused the one just seen, or
/// a rank's `tee`.
constexpr std::chrono::milliseconds kSettlingTime{500};

class Supervisor {
 public:
  Supervisor(const SignalQueue& signals, const OutputOptions& options, int ranks)
      : signals_(signals), output_(options, ranks) {}

  ExitStatus run(const std::vector<ProcessSpec>& ranks) {
    start(ranks);
    wait_for_outcome();
    stop_everything();
    output_.drain();
    return report();
  }

 private:
  void start(const std::vector<ProcessSpec>& ranks) {
    const FileDescriptor nothing(
        check_system_call(open("/dev/null", O_RDONLY | O_CLOEXEC), "open /dev/null"));
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      const FileDescriptor output = output_.connect(rank, Stream::kStdout);
      const FileDescriptor error = output_.connect(rank, Stream::kStderr);
      const pid_t id =
          tree_.spawn(ranks[rank], {
                                       .input = rank == 0 ? STDIN_FILENO : nothing.get(),
                                       .output = output.get(),
                                       .error = error.get(),
                                   });
      running_.emplace(id, rank);
    }
  }

  void wait_for_outcome() {
    wait_until({}, [&] { return running_.empty() || !failures_.empty() || interrupt_ != 0; });
    wait_until(Clock::now() + kSettlingTime, [&] {
      return !has_descendants_ || interrupt_ != 0 ||
             !std::ranges::all_of(failures_, may_be_consequence);
    });
    outcome_known_ = true;
  }

  void stop_everything() {
    if (!has_descendants_) return;
    if (!has_failed()) output_.say("roundel: stopping processes that the ranks left running");
    ProcessTree::signal_all(interrupt_ != 0 ? interrupt_ : SIGTERM);
    ProcessTree::signal_all(SIGCONT);  // A stopped process would not act on the request.
    if (wait_until(Clock::now() + kGracePeriod, [&] { return !has_descendants_; })) return;

    output_.say(fmt::format("roundel: killing what still runs after {} s", kGracePeriod.count()));
    kill_everything();
  }

  // Repeats, for a process that moved to a new group while the groups were being listed.
  void kill_everything() {
    const auto deadline = Clock::now() + kGracePeriod;
    while (has_descendants_ && Clock::now() < deadline) {
      ProcessTree::signal_all(SIGKILL);
      wait_until(Clock::now() + kSettlingTime, [&] { return !has_descendants_; });
    }
    if (has_descendants_) output_.say("roundel: some of the job's processes could not be killed");
  }

  ExitStatus report() {
    const bool flushed = flush();
    if (!flushed) output_.say("roundel: dropping output that nobody reads");
    for (const std::string& loss : output_.losses()) output_.say("roundel: " + loss);
    if (!failures_.empty()) {
      const Failure& cause = first_cause(failures_);
      for (const Failure& failure : failures_) {
        if (&failure == &cause) continue;
        output_.say(fmt::format("roundel: rank {} also failed, with status {}", failure.rank,
                                failure.exit_code));
      }
      output_.say(describe(cause));
    } else if (interrupt_ != 0) {
      output_.say(fmt::format("roundel: the job was stopped by {}", signal_name(interrupt_)));
    }
    flush(flushed ? kGracePeriod : kSettlingTime);
    return has_failed() || !output_.losses().empty() ? kFailure : kSuccess;
  }

  /// Waits for the readers of our output. Once the job has failed, gives up if they take nothing
  /// for as long as `patience`.
  bool flush(Clock::duration patience = kGracePeriod) {
    wait_until({}, [&] { return output_.backlog() == 0 || has_failed(); });
    while (const std::size_t before = output_.backlog()) {
      wait_until(Clock::now() + patience, [&] { return output_.backlog() == 0 || orphaned_; });
      if (output_.backlog() == before) return false;
    }
    handle_events(Clock::now());  // Collects the error of the last write.
    return true;
  }

  [[nodiscard]] bool has_failed() const { return !failures_.empty() || interrupt_ != 0; }

  /// Handles events until `done`, or returns false at the deadline.
  template <typename Condition>
  bool wait_until(Deadline deadline, Condition done) {
    while (!done()) {
      if (deadline && Clock::now() >= *deadline) return false;
      handle_events(deadline);
    }
    return true;
  }

  void handle_events(Deadline deadline) {
    using std::chrono::milliseconds;
    std::vector<pollfd> entries = output_.poll_entries();
    entries.push_back({.fd = signals_.descriptor(), .events = POLLIN, .revents = 0});
    const milliseconds timeout =
        deadline ? std::max(milliseconds(0), ceil<milliseconds>(*deadline - Clock::now()))
                 : milliseconds(-1);
    if (poll(entries.data(), entries.size(), static_cast<int>(timeout.count())) < 0 &&
        errno != EINTR) {
      throw_system_error("wait for the ranks");
    }
    output_.forward(entries, Clock::now());
    if (entries.back().revents == 0) return;
    while (const auto info = signals_.take()) handle_signal(*info);
  }

  void handle_signal(const signalfd_siginfo& info) {
    switch (const auto signal = static_cast<int>(info.ssi_signo)) {
      case SIGCHLD:
        // Exits that come close together raise one signal, which names the earliest.
        reap(static_cast<pid_t>(info.ssi_pid));
        while (reap(-1)) continue;
        break;
      case SIGTSTP:
        ProcessTree::signal_all(SIGSTOP);  // SIGTSTP does nothing in a session without a shell.
        break;
      case SIGCONT:
      case SIGUSR1:
      case SIGUSR2:
        ProcessTree::signal_all(signal);
        break;
      case kOrphanedSignal:
        orphaned_ = true;
        interrupt_ = SIGKILL;
        ProcessTree::signal_all(SIGKILL);
        break;
      default:
        if (interrupt_ == 0) interrupt_ = signal;
    }
  }

  bool reap(pid_t which) {
    int status = 0;
    const pid_t id = waitpid(which, &status, WNOHANG);
    if (id < 0 && which == -1) has_descendants_ = false;
    if (id <= 0) return false;
    const auto rank = running_.extract(id);
    if (!rank.empty() && status != 0 && !outcome_known_ && interrupt_ == 0) {
      const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
      failures_.push_back({
          .rank = rank.mapped(),
          .exit_code = signal != 0 ? 128 + signal : WEXITSTATUS(status),
          .signal = signal,
          .exited_at = Clock::now(),
          .last_stderr = output_.last_stderr(rank.mapped()),
      });
    }
    return true;
  }

  const SignalQueue& signals_;
  ProcessTree tree_;  // Before the output, whose files need the limit that this raises.
  Output output_;
  std::map<pid_t, int> running_;
  std::vector<Failure> failures_;
  int interrupt_ = 0;  // The first signal that asked for the job to end.
  bool has_descendants_ = true;
  bool outcome_known_ = false;  // Later exits are the launcher's doing.
  bool orphaned_ = false;
};

}  // namespace

ExitStatus supervise(const std::vector<ProcessSpec>& ranks, const OutputOptions& options) {
  return static_cast<ExitStatus>(run_guarded([&](const SignalQueue& signals) {
    try {
      return Supervisor(signals, options, static_cast<int>(ranks.size())).run(ranks);
    } catch (const std::exception& error) {
      ProcessTree::signal_all(SIGKILL);
      return report_error(error);
    }
  }));
}

ExitStatus report_error(const std::exception& error) {
  std::ignore = write_all(STDERR_FILENO, fmt::format("roundel: {}\n", error.what()));
  return dynamic_cast<const UsageError*>(&error) != nullptr ? kBadUsage : kFailure;
}

}  // namespace roundel::launch
