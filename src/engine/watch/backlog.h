#pragma once

#include <span>

#include "engine/operation.h"
#include "engine/watch/status.h"

namespace roundel::watch {

/// Completes `backlog` from a set's unfinished operations, and adds it to `snapshot`. Their waits
/// count from the first call that sees them. For the thread that drives the engine.
void add_backlog(Backlog backlog, const Operations& unfinished, Operation::Time now,
                 Snapshot& snapshot);

/// A send or a receive.
struct Message {
  Operation* operation;
  int set;
};

/// Likewise, for what `rank` has unfinished with `backlog.peer`.
void add_backlog(Backlog backlog, int rank, std::span<const Message> unfinished,
                 Operation::Time now, Snapshot& snapshot);

}  // namespace roundel::watch
