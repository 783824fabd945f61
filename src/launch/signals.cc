#include "launch/signals.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "launch/process.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

// sigabbrev_np() would need glibc 2.32.
constexpr auto kSignalNames = std::to_array<std::pair<int, std::string_view>>({
    {SIGHUP, "HUP"},   {SIGINT, "INT"},       {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},
    {SIGTRAP, "TRAP"}, {SIGABRT, "ABRT"},     {SIGBUS, "BUS"},   {SIGFPE, "FPE"},
    {SIGKILL, "KILL"}, {SIGUSR1, "USR1"},     {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"},
    {SIGPIPE, "PIPE"}, {SIGALRM, "ALRM"},     {SIGTERM, "TERM"}, {SIGXCPU, "XCPU"},
    {SIGXFSZ, "XFSZ"}, {SIGVTALRM, "VTALRM"}, {SIGPROF, "PROF"}, {SIGIO, "IO"},
    {SIGPWR, "PWR"},   {SIGSYS, "SYS"},
});

bool is_ignored(int signal) {
  struct sigaction action{};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

/// Stops as Ctrl-Z would, and returns when continued; at once, if there is no shell to do that.
void suspend() {
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGTSTP);
  raise(SIGTSTP);
  pthread_sigmask(SIG_UNBLOCK, &stop, nullptr);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
}

int relay_until_exit(const SignalQueue& signals, pid_t child) {
  int status = 0;
  while (check_system_call(waitpid(child, &status, WNOHANG), "wait for the supervisor") == 0) {
    pollfd readable{.fd = signals.descriptor(), .events = POLLIN, .revents = 0};
    poll(&readable, 1, -1);
    while (const auto info = signals.take()) {
      const auto signal = static_cast<int>(info->ssi_signo);
      if (signal == SIGCHLD) continue;
      kill(child, signal);
      if (signal == SIGTSTP) {
        suspend();
        kill(child, SIGCONT);
      }
    }
  }
  return status;
}

}  // namespace

std::string signal_name(int signal) {
  const auto* found =
      std::ranges::find_if(kSignalNames, [&](const auto& entry) { return entry.first == signal; });
  return found == kSignalNames.end() ? fmt::format("signal {}", signal)
                                     : fmt::format("SIG{}", found->second);
}

SignalQueue::SignalQueue(std::span<const int> also) {
  std::signal(SIGCHLD, SIG_DFL);  // While it is ignored, exit statuses are thrown away.
  std::signal(SIGPIPE, SIG_IGN);  // These two turn into errors of write().
  std::signal(SIGXFSZ, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGCONT, kOrphanedSignal}) sigaddset(&signals, signal);
  for (const int signal : also) sigaddset(&signals, signal);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP}) {
    if (!is_ignored(signal)) sigaddset(&signals, signal);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  descriptor_ = FileDescriptor(
      check_system_call(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "create a signalfd"));
}

std::optional<signalfd_siginfo> SignalQueue::take() const {
  signalfd_siginfo info{};
  if (read(descriptor_.get(), &info, sizeof info) <= 0) return std::nullopt;
  return info;
}

SavedSignalMask::SavedSignalMask() { pthread_sigmask(SIG_SETMASK, nullptr, &saved_); }

SavedSignalMask::~SavedSignalMask() { pthread_sigmask(SIG_SETMASK, &saved_, nullptr); }

int SavedSignalMask::discard_pending() const {
  sigset_t added;
  pthread_sigmask(SIG_SETMASK, nullptr, &added);
  for (int signal = 1; signal < NSIG; ++signal) {
    if (sigismember(&saved_, signal) == 1) sigdelset(&added, signal);
  }
  constexpr timespec kAtOnce{};
  int interrupt = 0;
  for (int signal = 0; (signal = sigtimedwait(&added, nullptr, &kAtOnce)) > 0;) {
    if (signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT) {
      interrupt = signal;
    }
  }
  return interrupt;
}

int run_guarded(const std::function<int(const SignalQueue&)>& body, std::span<const int> also) {
  open_missing_standard_streams();
  const SignalQueue signals(also);  // After the fork, each process reads its own signals from it.
  const pid_t parent = getpid();
  const std::vector<pid_t> strangers = ProcessTree::children();
  const pid_t child = check_system_call(fork(), "start the supervisor");
  if (child != 0) {
    // If it is the child that is killed, what it leaves comes to this process.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    const int status = relay_until_exit(signals, child);
    if (!WIFEXITED(status)) ProcessTree::signal_all(SIGKILL, strangers);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    if (WIFEXITED(status)) return WEXITSTATUS(status);
    throw Error(
        fmt::format("the job's supervisor was killed by {}", signal_name(WTERMSIG(status))));
  }

  setsid();
  prctl(PR_SET_PDEATHSIG, kOrphanedSignal);
  _exit(getppid() == parent ? body(signals) : 1);
}

}  // namespace roundel::launch
