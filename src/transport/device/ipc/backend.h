#pragma once

#include "transport/device/communicator.h"

namespace roundel::ipc {

const device::Backend& backend();

}  // namespace roundel::ipc
