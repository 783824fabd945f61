#pragma once

#include <string>

#include "transport/device/communicator.h"

namespace roundel::nccl {

const device::Backend& backend();

/// Throws UsageError if ROUNDEL_NCCL_SHARE_GPU is malformed.
void pose_as_own_host_if_asked(const Config& config);

/// Equal for two ranks that NCCL would find on one GPU.
std::string identify_gpu(int device);

}  // namespace roundel::nccl
