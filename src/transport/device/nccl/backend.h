#pragma once

#include <string>

#include "transport/device/communicator.h"

namespace roundel::nccl {

const device::Backend& backend();

/// Sets what NCCL reads when it is first used. It is for a runtime's start: later, the program's
/// threads may be reading the environment. Throws UsageError if ROUNDEL_NCCL_SHARE_GPU is
/// malformed.
void set_variables(const Config& config);

/// Equal for two ranks that NCCL would find on one GPU.
std::string identify_gpu(int device);

}  // namespace roundel::nccl
