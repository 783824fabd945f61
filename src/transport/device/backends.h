#pragma once

// Chooses among the implementations. It is the one place outside their folders that names them.

#include <span>
#include <string>

#include "transport/device/communicator.h"

namespace roundel::device {

/// Applies their settings as a runtime starts. Throws UsageError if one is malformed.
void configure_backends(const Config& config);

/// Equal for two ranks that share the GPU.
std::string identify_gpu(int device);

/// For members with these ranks and GPUs, which all make the same choice. Null means host memory.
const Backend* choose_backend(const Config& config, std::span<const int> ranks,
                              std::span<const std::string> gpus);

}  // namespace roundel::device
