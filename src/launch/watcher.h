#pragma once

#include <poll.h>

#include <chrono>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "launch/process.h"
#include "launch/signals.h"

namespace roundel::launch {

using Clock = std::chrono::steady_clock;
using Deadline = std::optional<Clock::time_point>;

/// With whatever is stuck, such as a reader or what a finished rank left running.
inline constexpr std::chrono::seconds kPatience{5};
/// From SIGTERM to SIGKILL once a rank has failed. With `kSettlingTime` it stays under 2 s.
inline constexpr std::chrono::seconds kTimeAfterFailure{1};
/// For processes that are about to exit anyway: the rank whose failure caused the one just seen, or
/// a rank's `tee`.
inline constexpr std::chrono::milliseconds kSettlingTime{500};

inline double seconds_of(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

/// The event loop of a process that answers for all its descendants.
class Watcher {
 public:
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  virtual ~Watcher() = default;

 protected:
  explicit Watcher(const SignalQueue& signals, Descriptors inherited = Descriptors::kStandard)
      : tree_(inherited), signals_(signals) {}

  /// What else to wait for. `on_ready` gets the same entries once poll() has filled them in.
  virtual std::vector<pollfd> poll_entries() = 0;
  virtual void on_ready(std::span<const pollfd> entries) = 0;
  virtual void on_exit(pid_t id, int wait_status) = 0;
  /// Every signal but SIGCHLD. This suspends, resumes or signals the descendants, or else notes
  /// that they must stop.
  virtual void on_signal(int signal);
  /// Prints a line of the launcher's own.
  virtual void say(std::string_view line) = 0;

  /// Handles events until `done`, or returns false at the deadline.
  bool wait_until(Deadline deadline, const std::function<bool()>& done);
  void handle_events(Deadline deadline);

  static void ask_to_stop(int signal, const std::vector<pid_t>& spared = {});
  /// Sends the signal to every descendant, and kills those that outlast `limit`.
  void stop_descendants(int signal, Clock::duration limit);
  void announce_killing(Clock::duration waited);
  void kill_descendants();

  [[nodiscard]] const ProcessTree& tree() const { return tree_; }
  [[nodiscard]] bool has_descendants() const { return has_descendants_; }
  /// The first signal that asked for the end, or 0.
  [[nodiscard]] int interrupt() const { return interrupt_; }
  [[nodiscard]] bool is_orphaned() const { return orphaned_; }
  /// Whether the descendants are to be killed without any more waiting.
  [[nodiscard]] bool is_hurried() const { return hurried_; }
  void hurry() { hurried_ = true; }

 private:
  bool reap(pid_t which);

  ProcessTree tree_;
  const SignalQueue& signals_;
  int interrupt_ = 0;
  Clock::time_point interrupted_at_;
  bool has_descendants_ = true;
  bool orphaned_ = false;
  bool hurried_ = false;
};

}  // namespace roundel::launch
