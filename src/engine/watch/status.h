#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "transport/encoding.h"

namespace roundel::watch {

/// What one rank has unfinished in one process set, or else in its sends and receives with a peer.
struct Backlog {
  static constexpr int kNoPeer = -1;

  int set = 0;
  int peer = kNoPeer;
  /// The set's, if only they know of it and there are `keys`.
  std::vector<int> ranks{};
  /// How many operations the set has matched. Two members with different counts cannot be compared,
  /// because news is on its way to one of them.
  std::uint64_t matches = 0;
  /// Equal for operations that would pair up.
  std::vector<std::uint64_t> keys{};
  bool joined = false;
  /// One is past the agreement, and so waits for no submission.
  bool under_way = false;
  bool on_gpu = false;

  /// Of the operation that has waited longest. A join counts only if there is nothing else.
  std::string oldest{};
  std::uint64_t oldest_key = 0;
  bool oldest_is_join = false;
  std::chrono::milliseconds waited{};

  /// Tells a rank's backlogs apart.
  using Scope = std::pair<int, int>;
  [[nodiscard]] Scope scope() const { return {set, peer}; }
};

/// A rank's unfinished operations at one moment. It has a backlog for each of its sets.
struct Snapshot {
  std::vector<Backlog> backlogs;
  /// The kernel's ids of the threads that sleep in the engine.
  std::vector<int> waiters{};
  bool in_graph = false;
  /// A timeout will soon end one of the waits, and the program may go on from that.
  bool times_out = false;
  /// The oldest operation that keeps a thread from returning to the interpreter, if there is one.
  std::string uninterruptible{};
  std::chrono::steady_clock::time_point uninterruptible_since{};
};

enum class Activity : std::uint8_t {
  kRunning,
  /// It waits, but something in the process could still submit an operation.
  kIdle,
  /// It can submit nothing until one of its operations ends.
  kStuck,
};

/// What a rank reports while an operation of its own is late. No backlogs: that is over.
struct Status {
  std::vector<Backlog> backlogs{};
  Activity activity = Activity::kRunning;
  std::string place{};
  /// If it is idle: what could still submit.
  std::string hope{};
};

void put_status(std::string& note, const Status& status);
Status read_status(Reader& note);

}  // namespace roundel::watch
