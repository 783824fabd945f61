#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "transport/cluster/chunk_slots.h"
#include "transport/cluster/host_map.h"
#include "transport/cluster/link.h"
#include "transport/transport.h"

namespace roundel::cluster {

/// Allreduce, reducescatter and allgather across hosts. See Channel for what each computes.
///
/// The data is cut into chunks, and each chunk into one block for each member, its *owner*. Every
/// host has one *agent* for each owner; see HostMap. A block passes through up to four stages:
///   1. each host reduces it, through shared memory, into its agent's buffer;
///   2. the agents send these partial results inward to the owner, who folds them in host order;
///   3. the owner sends the result outward to the agents;
///   4. each agent hands it to its neighbours, through shared memory.
/// A reducescatter is stages 1 and 2, and an allgather 3 and 4. So a block crosses to each host
/// once in each direction, however many ranks that has, and while some chunks cross, others are in
/// the local stages.
class Pipeline {
 public:
  /// `local` connects this host's members. It is not used if the map shows no neighbour.
  Pipeline(Link& link, Channel& local, ChunkSlots& slots, HostMap host_map,
           std::size_t staging_bytes);

  Task allreduce(const Payload& payload);
  Task reducescatter(std::span<const Payload> shares);
  Task reduce_at_owners(std::span<const Payload> shares);
  Task allgather(std::span<const Payload> blocks);

 private:
  struct Plan {
    /// One for each owner, or else one that they share.
    std::span<const Payload> payloads;
    std::size_t block_bytes = 0;
    std::size_t chunks = 0;
    bool reduces = false;
    bool spreads = false;
    /// To how many hosts each passes a block on its way outward.
    std::size_t fan_out = 0;
    /// The first chunks, in which every host hears from all the others, so that none gets ahead.
    std::size_t answered_chunks = 0;
  };
  struct Block {
    const Payload& payload;
    Window window;
    /// What the payload has in the window.
    std::size_t bytes;
  };

  [[nodiscard]] Plan plan_for(std::span<const Payload> payloads) const;
  [[nodiscard]] Block block(std::size_t chunk, std::size_t owner) const;
  /// Where a chunk's buffer holds the block of an owner for whom this rank is the agent.
  [[nodiscard]] std::span<std::byte> held(std::size_t chunk, std::size_t owner) const;
  /// Where it holds another host's contribution to this rank's own block.
  [[nodiscard]] std::span<std::byte> inbound(std::size_t chunk, std::size_t host) const;

  Task run(Plan plan);
  void pack(std::size_t chunk) const;
  Task reduce_locally(std::size_t chunk);
  Task cross(std::size_t chunk);
  void send(std::size_t chunk, std::span<const std::byte> bytes, std::size_t member, Tag tag);
  void move_inward(std::size_t chunk);
  void fold(std::size_t chunk);
  void receive_outward(std::size_t chunk);
  void send_outward(std::size_t chunk, std::size_t owner);
  void unpack(std::size_t chunk) const;
  Task spread_locally(std::size_t chunk);

  Link& link_;
  Channel& local_;
  ChunkSlots& slots_;
  HostMap host_map_;
  std::size_t max_block_bytes_;
  /// By neighbour: the owners for whom it is the agent.
  std::vector<std::vector<std::size_t>> owners_;
  /// This rank's index among the neighbours.
  std::size_t local_self_;
  /// By owner: its index in its agent's list.
  std::vector<std::size_t> positions_;

  Plan plan_;
  std::vector<Payload> local_payloads_;
  std::vector<std::byte*> operands_;
};

}  // namespace roundel::cluster
