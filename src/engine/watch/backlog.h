#pragma once

#include "engine/operation.h"
#include "engine/watch/status.h"

namespace roundel::watch {

/// Completes `backlog` from a set's unfinished operations, and adds it to `snapshot`. Their waits
/// count from the first call that sees them. For the thread that drives the engine.
void add_backlog(Backlog backlog, const Operations& unfinished, Operation::Time now,
                 Snapshot& snapshot);

}  // namespace roundel::watch
