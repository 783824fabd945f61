#pragma once

#include <span>
#include <string>
#include <vector>

namespace roundel {

/// What the engine cannot see of the program that calls it. The Python module provides one. Without
/// it a deadlock is reported, but with no lines of source, and never ends the job.
class Interpreter {
 public:
  struct Inspection {
    /// Where the program waits, such as "train.py:12".
    std::string place;
    /// The names of the threads, other than the waiting ones, that could submit an operation.
    std::vector<std::string> other_threads;
  };

  virtual ~Interpreter() = default;

  /// `waiting` holds the kernel's ids of the threads that are blocked in the engine. Runs on a
  /// thread of its own, and may block or throw.
  virtual Inspection inspect(std::span<const int> waiting) = 0;
  /// A signal whose handler the program has not been able to run, or 0. Called several times a
  /// second from one background thread, and must not block.
  virtual int unanswered_signal() = 0;
  /// Called now and then by a thread that waits for the other ranks to start. May throw.
  virtual void run_signal_handlers() = 0;
};

}  // namespace roundel
