#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/log.h"
#include "engine/watch/activity_probe.h"
#include "engine/watch/heartbeat.h"
#include "engine/watch/stall_detector.h"
#include "engine/watch/timeline.h"

namespace roundel::watch {

/// A thread that goes on whatever the program does. It beats, listens for its neighbours' beats,
/// reports late operations, carries out verdicts, and ships the timeline.
class Watchdog {
 public:
  using Clock = std::chrono::steady_clock;

  /// What it needs of the engine. None of these waits for the thread that is driving it.
  struct EngineAccess {
    /// While the engine is in a poll, one from since the last call, or nothing.
    std::function<std::optional<Snapshot>(Clock::time_point now)> snapshot;
    /// Ends the timeline's spans of the operations that are about to fail.
    std::function<void(const std::string& error)> record_unfinished;
    /// Tells the launcher of a verdict.
    std::function<void(const Departure&)> report;
    /// Fails every operation and leaves the job, unless the engine is in the middle of a poll.
    std::function<void(const Departure&)> abort;
    StallDetector::Members members;
    /// At every turn. It takes no lock that a poll holds.
    std::function<void(Clock::time_point now)> look_at_gpus;
  };

  Watchdog(const Config& config, NoteCarrier& carrier, Timeline& timeline, EngineAccess engine);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { stop(); }

  void start();
  void stop();
  /// Tells the neighbours to expect no more beats. Any thread may call it.
  void say_goodbye();
  /// No more notes go to a rank that is lost, since MPICH can crash in a send to a dead one. Any
  /// thread may call it.
  void spare(int lost_rank) { lost_rank_ = lost_rank; }

 private:
  void run();
  void tick(Clock::time_point now, Clock::duration elapsed);
  void read(const Note& note, Clock::time_point now);
  void beat(Clock::time_point now, Clock::duration elapsed);
  void look_at_engine(Clock::time_point now);
  void look_for_signal(Clock::time_point now);
  void make_way_for_signal(const Snapshot& snapshot, Clock::time_point now);
  void send_status(Status status, Clock::time_point now);
  void pronounce(const Departure& verdict, Clock::time_point now);
  void accept(const Departure& verdict, Clock::time_point now);
  void carry_out(const Departure& verdict, Clock::time_point now);
  void tell(int rank, std::string_view note);
  void tell_neighbours(std::string_view note);

  const Config& config_;
  const Log log_;
  NoteCarrier& carrier_;
  Timeline& timeline_;
  const EngineAccess engine_;
  const std::vector<int> neighbours_;
  /// An operation is late once it has waited for two of these. Its rank then reports once in each.
  const Clock::duration period_;
  const Clock::duration beat_interval_;

  Heartbeats heartbeats_;
  ActivityProbe activity_probe_;
  StallDetector stall_detector_;
  Clock::time_point next_beat_;
  Clock::time_point next_status_;
  Clock::time_point next_review_;
  bool was_late_ = false;
  /// The signal that the program has yet to handle, or 0, and when it was first seen.
  int signal_ = 0;
  Clock::time_point signal_seen_;
  Clock::time_point hushed_until_;
  std::optional<Departure> verdict_;
  Clock::time_point carry_out_at_;
  bool must_report_ = false;

  std::atomic<bool> gone_ = false;
  std::atomic<int> lost_rank_ = -1;
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;  // Guarded by mutex_.
  std::thread thread_;
};

}  // namespace roundel::watch
