#pragma once

#include <memory>

#include "roundel/config.h"
#include "transport/shm/rendezvous.h"
#include "transport/transport.h"

namespace roundel::shm {

/// The transport between the ranks of one host. A channel joins those of its ranks that are here.
std::unique_ptr<Transport> make_transport(const Config& config, Meeting meeting);

}  // namespace roundel::shm
