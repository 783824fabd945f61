#pragma once

// Which transfers between GPUs make up each collective.

#include <vector>

#include "engine/matcher.h"
#include "engine/membership.h"
#include "transport/device/communicator.h"

namespace roundel {

/// Depends on the signature alone, so that every member finds the same.
bool can_run(const device::Backend& backend, const Request& request);

/// Appends the transfers of `operation`, which is this rank's part in `match`. Outputs whose size
/// was not known before are allocated, for use on `stream`.
void append_transfers(const Match& match, Operation& operation, const Membership& membership,
                      CudaStream stream, std::vector<device::Transfer>& transfers);

}  // namespace roundel
