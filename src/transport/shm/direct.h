#pragma once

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

}  // namespace roundel::shm
