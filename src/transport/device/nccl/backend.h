#pragma once

// NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It then connects them by
// sockets, which is slow, but lets a machine with one GPU run the very code that a cluster runs.

#include <string>

#include "roundel/config.h"

namespace roundel::nccl {

/// Under ROUNDEL_NCCL_SHARE_GPU=1, sets NCCL's variables so that this process is a host of its own.
/// NCCL reads them once, when it is first used. Throws UsageError if the setting is malformed.
void pose_as_own_host_if_asked(const Config& config);

/// What NCCL has been told that this process's host is called. Empty if nothing.
std::string posed_host();

}  // namespace roundel::nccl
