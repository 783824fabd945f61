#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "transport/cluster/chunk_slots.h"
#include "transport/cluster/host_map.h"
#include "transport/cluster/link.h"
#include "transport/transport.h"

namespace roundel::cluster {

/// Channel::alltoall across hosts. No two members are sent the same data, so each pair on different
/// hosts deals directly, while the neighbours exchange theirs through shared memory.
class Alltoall {
 public:
  Alltoall(Link& link, Channel& local, Flights& flights, const Geography& geography,
           std::size_t staging_bytes);

  Task run(std::span<const Stream> outgoing, std::span<const Stream> incoming, Traffic traffic);

 private:
  Task with_other_hosts(std::span<const Stream> outgoing, std::span<const Stream> incoming);
  Task cross(std::span<const Stream> outgoing, std::span<const Stream> incoming, std::size_t chunk);

  Link& link_;
  Channel& local_;
  Flights& flights_;
  const Geography& geography_;
  std::size_t block_bytes_;
  /// The members on other hosts, starting after this one, so that not all turn to the same.
  std::vector<std::size_t> strangers_;
  std::vector<Stream> local_outgoing_;
  std::vector<Stream> local_incoming_;
};

}  // namespace roundel::cluster
