#pragma once

// Which calls to NCCL make up each collective.

#include <vector>

#include "engine/matcher.h"
#include "engine/membership.h"
#include "transport/device/nccl/communicator.h"

namespace roundel {

/// Depends on the signature alone, so that every member finds the same.
bool nccl_can_run(const Request& request);

/// Appends the transfers of `operation`, which is this rank's part in `match`. Outputs whose size
/// was not known before are allocated, for use on `stream`.
void append_transfers(const Match& match, Operation& operation, const Membership& membership,
                      CudaStream stream, std::vector<nccl::Transfer>& transfers);

}  // namespace roundel
