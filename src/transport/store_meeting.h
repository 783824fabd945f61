#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/config.h"

namespace roundel {

/// Lets the ranks of a job that is starting tell each other things through `config.store`.
///
/// The store may hold keys of earlier jobs, and the ranks cannot count those alike: torchrun's
/// agents disagree on the number of restarts. So rank 0 draws a name for the meeting, under which
/// all other keys lie, and a rank believes in a meeting only once that has echoed its own draw.
class StoreMeeting {
 public:
  explicit StoreMeeting(const Config& config);

  /// Returns every rank's bytes. Throws PeerLostError, naming the missing ranks, after
  /// `config.start_timeout`. Rank 0 returns last, so it may end the store at any time.
  std::vector<std::string> allgather(std::string_view own);

 private:
  using Clock = std::chrono::steady_clock;
  /// By rank: its draw, its size of the job and its bytes, or nothing if it has not come.
  using Entries = std::vector<std::string>;

  Entries lead(const std::string& own);
  Entries follow(const std::string& own);
  [[nodiscard]] Entries find_the_missing(const std::string& own) const;
  [[nodiscard]] Entries read_entries() const;
  [[nodiscard]] std::vector<std::string> unpack(const Entries& entries) const;
  [[nodiscard]] std::string key(std::string_view what, int rank = 0) const;
  /// Returns false if the time has run out.
  bool wait_until(Clock::time_point deadline, const std::function<bool()>& done) const;

  const Config& config_;
  Store& store_;
  int rank_;
  int size_;
  std::string draw_;
  std::string name_;
  int round_ = 0;
};

}  // namespace roundel
