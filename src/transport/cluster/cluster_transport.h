#pragma once

#include <memory>

#include "roundel/config.h"
#include "transport/cluster/message_exchange.h"
#include "transport/point_to_point.h"
#include "transport/transport.h"

namespace roundel::cluster {

/// The transport of a job on several hosts, which `config.hosts` tells apart. `local` connects the
/// ranks of this host.
std::unique_ptr<Transport> make_transport(const Config& config, std::unique_ptr<Transport> local,
                                          std::shared_ptr<PointToPoint> network,
                                          std::size_t eager_bytes_of_pair = kEagerBytesOfPair);

}  // namespace roundel::cluster
