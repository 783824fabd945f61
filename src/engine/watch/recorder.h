#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>

#include "core/report.h"
#include "engine/operation.h"

namespace roundel::watch {

/// Times this rank's operations, for the timeline and the summary. Any thread may call it.
class Recorder {
 public:
  using Clock = std::chrono::steady_clock;

  /// While one lasts, the program counts as waiting or transferring, and not as computing.
  class Wait {
   public:
    explicit Wait(Recorder& recorder) : recorder_(recorder) {
      if (recorder_.summarising_) recorder_.begin_wait();
    }
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait() {
      if (recorder_.summarising_) recorder_.end_wait();
    }

   private:
    Recorder& recorder_;
  };

  explicit Recorder(bool summarising) : summarising_(summarising) {}

  [[nodiscard]] bool active() const { return summarising_ || tracing(); }
  [[nodiscard]] bool tracing() const { return tracing_.load(std::memory_order_relaxed); }
  void set_tracing(bool on) { tracing_ = on; }

  /// Each operation that `begin` has seen must reach `end`, or else `cancel`.
  void begin(Operation& operation, int set);
  void end(const Operation& operation, std::string_view error);
  void cancel(const Operation& operation);

  /// Passes on encoded events, oldest first and a note's worth at a time, until `take` refuses.
  /// Returns whether none is left. One thread at a time may call it.
  bool drain(const std::function<bool(const std::string& events)>& take);
  /// How many events found no room since the last call.
  std::size_t take_dropped() { return dropped_.exchange(0); }

  [[nodiscard]] Report summary();

 private:
  void begin_wait();
  void end_wait();
  void trace(const Operation& operation, std::string_view error, Clock::time_point agreed,
             Clock::time_point now);

  const bool summarising_;
  const Clock::time_point start_ = Clock::now();
  /// Both clocks are slewed alike, and the steady one never jumps.
  const std::chrono::nanoseconds to_wall_time_ =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  std::atomic<bool> tracing_ = false;
  std::atomic<std::size_t> dropped_ = 0;

  std::mutex mutex_;
  std::deque<std::string> chunks_;
  int waits_ = 0;
  Clock::time_point blocked_since_;
  Clock::time_point transfers_counted_until_;
  Clock::duration blocked_{};
  Clock::duration transferring_{};
};

}  // namespace roundel::watch
