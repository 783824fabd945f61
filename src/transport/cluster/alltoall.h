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
  Alltoall(Link& link, Channel& local, ChunkSlots& slots, const HostMap& host_map,
           std::size_t staging_bytes);

  Task run(std::span<const Payload> outgoing, std::span<const Payload> incoming, Traffic traffic);

 private:
  Task with_other_hosts(std::span<const Payload> outgoing, std::span<const Payload> incoming);
  Task cross(std::span<const Payload> outgoing, std::span<const Payload> incoming,
             std::size_t chunk);

  Link& link_;
  Channel& local_;
  ChunkSlots& slots_;
  const HostMap& host_map_;
  std::size_t block_bytes_;
  /// The members on other hosts, starting after this one, so that not all turn to the same.
  std::vector<std::size_t> strangers_;
  std::vector<Payload> local_outgoing_;
  std::vector<Payload> local_incoming_;
};

}  // namespace roundel::cluster
