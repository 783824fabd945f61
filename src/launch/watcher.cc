#include "launch/watcher.h"

#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <limits>

#include <fmt/core.h>

namespace roundel::launch {
namespace {

/// One Ctrl-C arrives twice if a wrapper, such as `timeout`, passes on what the terminal has sent.
constexpr std::chrono::milliseconds kEchoTime{200};

}  // namespace

void Watcher::on_signal(int signal) {
  switch (signal) {
    case SIGTSTP:
      ProcessTree::signal_all(SIGSTOP);  // SIGTSTP does nothing in a session without a shell.
      break;
    case SIGCONT:
    case SIGUSR1:
    case SIGUSR2:
      ProcessTree::signal_all(signal);
      break;
    case kOrphanedSignal:
      orphaned_ = hurried_ = true;
      interrupt_ = SIGKILL;
      break;
    default:
      if (interrupt_ == 0) {
        interrupt_ = signal;
        interrupted_at_ = Clock::now();
      } else if (signal == SIGINT && Clock::now() - interrupted_at_ > kEchoTime) {
        hurried_ = true;
      }
  }
}

bool Watcher::wait_until(Deadline deadline, const std::function<bool()>& done) {
  while (!done()) {
    if (deadline && Clock::now() >= *deadline) return false;
    handle_events(deadline);
  }
  return true;
}

void Watcher::handle_events(Deadline deadline) {
  using std::chrono::milliseconds;
  std::vector<pollfd> entries = poll_entries();
  entries.push_back({.fd = signals_.descriptor(), .events = POLLIN, .revents = 0});
  const milliseconds timeout =
      deadline ? std::clamp(ceil<milliseconds>(*deadline - Clock::now()), milliseconds(0),
                            milliseconds(std::numeric_limits<int>::max()))
               : milliseconds(-1);
  if (poll(entries.data(), entries.size(), static_cast<int>(timeout.count())) < 0 &&
      errno != EINTR) {
    throw_system_error("wait for the ranks");
  }
  on_ready(std::span(entries).first(entries.size() - 1));
  if (entries.back().revents == 0) return;
  while (const auto info = signals_.take()) {
    if (info->ssi_signo != SIGCHLD) {
      on_signal(static_cast<int>(info->ssi_signo));
      continue;
    }
    // Exits that come close together raise one signal, which names the earliest.
    reap(static_cast<pid_t>(info->ssi_pid));
    while (reap(-1)) continue;
  }
}

void Watcher::ask_to_stop(int signal, const std::vector<pid_t>& spared) {
  ProcessTree::signal_all(signal, spared);
  ProcessTree::signal_all(SIGCONT);  // A stopped process would not act on the request.
}

void Watcher::stop_descendants(int signal, Clock::duration limit) {
  ask_to_stop(signal);
  wait_until(Clock::now() + limit, [&] { return !has_descendants_ || hurried_; });
  if (!has_descendants_) return;
  if (!hurried_) announce_killing(limit);
  kill_descendants();
}

void Watcher::announce_killing(Clock::duration waited) {
  say(hurried_ ? "roundel: killing what still runs"
               : fmt::format("roundel: killing what still runs after {} s", seconds_of(waited)));
}

// Repeats, for a process that moved to a new group while the groups were being listed.
void Watcher::kill_descendants() {
  const auto deadline = Clock::now() + kPatience;
  while (has_descendants_ && Clock::now() < deadline) {
    ProcessTree::signal_all(SIGKILL);
    wait_until(Clock::now() + kSettlingTime, [&] { return !has_descendants_; });
  }
  if (has_descendants_) say("roundel: some of the job's processes could not be killed");
}

bool Watcher::reap(pid_t which) {
  int status = 0;
  const pid_t id = waitpid(which, &status, WNOHANG);
  if (id < 0 && which == -1) has_descendants_ = false;
  if (id <= 0) return false;
  on_exit(id, status);
  return true;
}

}  // namespace roundel::launch
