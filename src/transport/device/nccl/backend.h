#pragma once

#include "transport/device/communicator.h"

namespace roundel::nccl {

const device::Backend& backend();

}  // namespace roundel::nccl
