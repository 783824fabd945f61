#pragma once

#include <memory>
#include <string>

#include "core/environment.h"
#include "transport/ucx/module.h"

namespace roundel::ucx {

/// Opens the module and starts UCX on `interfaces`, whose names have commas between them. Where
/// there are none, or UCX_NET_DEVICES is set, UCX chooses. Throws Error.
std::shared_ptr<Network> open(int rank, const std::string& interfaces,
                              const Environment& environment);

}  // namespace roundel::ucx
