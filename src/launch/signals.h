#pragma once

#include <sys/signalfd.h>

#include <csignal>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "core/file_descriptor.h"

namespace roundel::launch {

/// "SIGSEGV", or "signal 40" for one that has no name.
std::string signal_name(int signal);

/// Tells a guarded process that the one it was forked from has died.
inline constexpr int kOrphanedSignal = SIGPWR;

/// The signals that concern a job, as data. The caller's ignored ones (under nohup, say) stay out.
class SignalQueue {
 public:
  /// Blocks the signals, and `also` those, so it must come before any thread.
  explicit SignalQueue(std::span<const int> also);

  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  [[nodiscard]] std::optional<signalfd_siginfo> take() const;

 private:
  FileDescriptor descriptor_;
};

/// Undoes, as it ends, the blocking that a `SignalQueue` has done since it began.
class SavedSignalMask {
 public:
  SavedSignalMask();
  SavedSignalMask(const SavedSignalMask&) = delete;
  SavedSignalMask& operator=(const SavedSignalMask&) = delete;
  ~SavedSignalMask();

  /// Drops the signals that would arrive then. Returns one that asks for the end, or 0.
  [[nodiscard]] int discard_pending() const;

 private:
  sigset_t saved_{};
};

/// Runs `body` in a child in a session of its own, relays signals to it, and returns its result.
/// Whatever kills this process or its group, even SIGKILL, thus leaves someone to clean up. The
/// child also starts without children, where this process may have some: bash's `> >(tee log)`.
/// `body` must not throw.
int run_guarded(const std::function<int(const SignalQueue&)>& body, std::span<const int> also = {});

}  // namespace roundel::launch
