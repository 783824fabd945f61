#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "core/log.h"
#include "core/task.h"
#include "transport/payload.h"
#include "transport/shm/arena.h"

namespace roundel::shm {

/// Delivers tensors in one copy, by reading them from the sender's private memory.
///
/// Containers and ptrace policies often forbid that, so the first delivery is also the probe: if
/// any member's read fails, all of them learn of it, and none tries again.
class DirectDelivery {
 public:
  DirectDelivery(Arena& arena, Log log) : arena_(arena), log_(log), inbox_(arena.size()) {}

  /// The same on every member.
  [[nodiscard]] bool works() const { return works_; }

  /// As StagedCollectives::deliver, for verbatim payloads. Afterwards, unless `works()`, the
  /// delivery must be repeated by staging.
  Task deliver(std::span<const Payload> outgoing, std::span<const Payload> incoming, Stores stores);

 private:
  Arena& arena_;
  Log log_;
  bool works_ = true;
  std::string message_;
  std::vector<std::string> inbox_;
};

/// Finds out whether deliveries of one kind and size are faster read directly or staged. That
/// differs twofold either way between machines, by what pinning a page costs and by whether the
/// cores share a cache. So the first few take turns, and the members then compare their times.
class Race {
 public:
  static constexpr int kHeats = 8;

  /// These two are the same on every member.
  [[nodiscard]] bool reads_directly() const {
    return heats_ < kHeats ? heats_ % 2 == 0 : direct_has_won_;
  }
  [[nodiscard]] bool awaits_verdict() const { return heats_ == kHeats && !is_decided_; }

  /// Counts a delivery that took the way that `reads_directly` gave.
  void record(std::chrono::nanoseconds time, std::size_t bytes);
  /// What this member tells the others for the verdict.
  [[nodiscard]] std::string report() const;
  /// Takes every member's report.
  void decide(std::span<const std::string> reports);

 private:
  /// For a byte: read directly, and staged.
  using Times = std::array<double, 2>;
  static constexpr double kUntimed = std::numeric_limits<double>::infinity();

  /// The least, since a page fault or a late peer only ever adds time.
  Times best_{kUntimed, kUntimed};
  int heats_ = 0;
  bool is_decided_ = false;
  bool direct_has_won_ = false;
};

}  // namespace roundel::shm
