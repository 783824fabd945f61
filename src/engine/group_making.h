#pragma once

// How members agree on where a new process set's channel lies.

#include <memory>
#include <vector>

#include "engine/engine.h"
#include "roundel/group.h"

namespace roundel {

/// Throws UsageError unless the sorted `ranks` can form a set in a job of that size.
void require_valid_ranks(const std::vector<int>& ranks, int size);

/// All ranks call it. The set gets the next of the positive ids.
std::shared_ptr<ProcessSet> open_set_with_all(Engine& engine, const Group& world,
                                              std::vector<int> ranks);

/// Only the members call it. The set gets a negative id, which no other set of the job has.
std::shared_ptr<ProcessSet> open_set_among_members(Engine& engine, const Group& world,
                                                   std::vector<int> ranks);

}  // namespace roundel
