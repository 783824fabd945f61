#pragma once

#include <cstddef>
#include <memory>

#include "transport/departure.h"
#include "transport/pipe.h"
#include "transport/point_to_point.h"

namespace roundel::cluster {

/// The network's tag for all pipes. Those of process sets follow it.
inline constexpr int kPipeTag = 0;

/// A pipe to a rank on another host. It moves only as the network is polled.
std::unique_ptr<Pipe> open_pipe(std::shared_ptr<PointToPoint> network, int peer,
                                std::size_t staging_bytes);

/// Ends the pipe to `peer`, open or not, behind whatever is in it.
void end_pipe(PointToPoint& network, int peer, const Departure& departure);

}  // namespace roundel::cluster
