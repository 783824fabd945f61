#pragma once

#include <chrono>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "engine/watch/status.h"
#include "roundel/interpreter.h"

namespace roundel::watch {

/// Finds out whether this rank, whose operations are late, could still submit another.
class ActivityProbe {
 public:
  using Clock = std::chrono::steady_clock;

  /// `interpreter` may be null.
  explicit ActivityProbe(std::shared_ptr<Interpreter> interpreter)
      : interpreter_(std::move(interpreter)) {}

  /// Call it before taking each snapshot. What the interpreter saw then lies between two snapshots,
  /// and holds for both if they are equal.
  void hear_interpreter();
  Status examine(Snapshot snapshot, Clock::time_point now);
  /// Call it when no operation is late any more.
  void reset();

 private:
  /// Whether the process has been computing since the last call.
  bool is_busy(Clock::time_point now);
  void ask_interpreter(std::vector<int> waiters);

  std::shared_ptr<Interpreter> interpreter_;
  /// Changes whenever an operation is submitted or matched, or another thread waits.
  std::vector<std::uint64_t> fingerprint_;
  Clock::time_point examined_at_;
  std::chrono::nanoseconds processor_time_{};
  std::future<Interpreter::Inspection> question_;
  bool question_is_current_ = false;
  std::optional<Interpreter::Inspection> answer_;
};

}  // namespace roundel::watch
