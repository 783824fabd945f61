#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "core/log.h"
#include "core/process.h"
#include "engine/messenger.h"
#include "engine/operation.h"
#include "engine/process_set.h"
#include "engine/watch/departure_reporter.h"
#include "engine/watch/watchdog.h"
#include "roundel/config.h"
#include "transport/transport.h"

namespace roundel {

/// What this rank has counted, to give new process sets their ids.
struct SetIds {
  /// Held from a reservation until its set is open, and guards the counts.
  std::mutex opening;
  int with_all = 0;
  std::int64_t among_members = 0;
};

/// Decides which thread does the work.
///
/// A thread that waits for an operation *borrows* the engine: it polls every process set itself, so
/// a blocking call involves no other thread. The progress thread polls only while something is
/// unfinished and nobody is borrowing. A poll never waits, so threads can take turns at any point.
class Engine {
 public:
  using Duration = std::chrono::nanoseconds;
  static constexpr Duration kForever = Duration::max();

  Engine(Config config, std::unique_ptr<Transport> transport);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool in_forked_child() const { return fork_detector_.in_forked_child(); }
  /// Throws UsageError in a forked child, which must not speak in its parent's name.
  void require_own_process() const;

  /// See group_making.h. Set 0, of all ranks, is open from the start.
  [[nodiscard]] SetIds& set_ids() { return set_ids_; }
  Reservation reserve(const std::vector<int>& ranks);
  std::shared_ptr<ProcessSet> open_set(int id, std::vector<int> ranks,
                                       std::span<const Reservation> by_member);
  /// Without `leaving`, all members are doing the same and need not be told.
  void remove_set(ProcessSet& set, const std::optional<Departure>& leaving = {});
  [[nodiscard]] std::vector<std::shared_ptr<ProcessSet>> sets() const;
  [[nodiscard]] std::shared_ptr<ProcessSet> find_set(int id) const;

  /// Submits a request and leaves it to the progress thread.
  std::shared_ptr<Operation> start(ProcessSet& set, Request&& request);
  /// Submits a request, then does as `wait_for`. Returns null if it succeeded on the spot, and
  /// has filled in `result`.
  std::shared_ptr<Operation> attempt(ProcessSet& set, Request&& request, Duration patience,
                                     Result& result);
  void wait_for(Operation& operation, Duration patience);
  void decline(ProcessSet& set, Collective collective, std::string name, std::string_view reason);

  [[nodiscard]] watch::Timeline& timeline() { return timeline_; }
  /// `failure` is why this rank fails, if it does.
  void shutdown(std::optional<std::string_view> failure = {});

 private:
  using Clock = std::chrono::steady_clock;
  class Loan;

  [[noreturn]] void refuse(ProcessSet& set, const Request& request, std::string_view fault);
  // Each of these declines the request, and throws, if it fails.
  void validate(ProcessSet& set, const Request& request);
  void provide_outputs(ProcessSet& set, Request& request, Result& result);
  void submit(ProcessSet& set, const std::shared_ptr<Operation>& operation);

  /// Returns false if the name is in flight.
  bool enqueue(ProcessSet& set, const std::shared_ptr<Operation>& operation);
  void drive(Operation& operation, Duration patience);
  void run_progress_thread();
  void call_progress_thread();
  void pin_progress_thread();

  /// Returns whether anything advanced. Gives up the lock before it calls back.
  bool poll(std::unique_lock<std::mutex> driving);
  bool try_poll();
  template <typename Stop>
  void sleep(Duration limit, Stop stop);
  void complete(const Operations& finished);

  watch::Watchdog::EngineAccess access_for_watchdog();
  std::optional<watch::Snapshot> snapshot(Clock::time_point now);
  /// Needs drive_mutex_.
  watch::Snapshot inspect_sets(Clock::time_point now);
  void record_unfinished(const std::string& error);
  void abort(const Departure& verdict);
  /// Needs both mutexes.
  std::shared_ptr<ProcessSet> add_set(int id, std::vector<int> ranks,
                                      std::unique_ptr<Channel> channel);
  // These need drive_mutex_.
  std::shared_ptr<ProcessSet> open_pair(int peer);
  void close_set(ProcessSet& set, const std::exception_ptr& reason, Operations& finished,
                 const std::optional<Departure>& leaving = {});
  void report_loss(const Departure& loss);
  /// Only the first call's reason reaches the peers.
  void leave(const Departure& departure);

  const Config config_;
  const Log log_;
  const ForkDetector fork_detector_;
  const std::unique_ptr<Transport> transport_;
  const bool may_spin_;
  watch::DepartureReporter reporter_;
  watch::Recorder recorder_;
  watch::Timeline timeline_;
  watch::Watchdog watchdog_;

  /// Held during a poll. Changing `sets_` takes both mutexes, so reading it takes either.
  std::mutex drive_mutex_;
  mutable std::mutex sets_mutex_;
  const std::unique_ptr<SharedGpuState> gpus_;  // Guarded by drive_mutex_, but for its releaser.
  std::vector<std::shared_ptr<ProcessSet>> sets_;
  SetIds set_ids_;
  Messenger messenger_;
  bool aborted_ = false;  // Guarded by drive_mutex_.
  /// Guards changes to the two below. It is taken after drive_mutex_.
  std::mutex snapshot_mutex_;
  std::atomic<Clock::time_point> snapshot_wanted_at_{Clock::time_point()};
  std::optional<watch::Snapshot> left_snapshot_;

  std::atomic<std::size_t> unfinished_ = 0;
  std::atomic<int> borrowers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::once_flag stopped_;
  std::mutex idle_mutex_;
  std::condition_variable work_available_;
  std::thread progress_thread_;
};

}  // namespace roundel
