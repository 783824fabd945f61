#pragma once

#include <memory>
#include <string>
#include <vector>

#include "roundel/config.h"
#include "transport/shm/shared_file.h"
#include "transport/shm/unix_socket.h"

namespace roundel::shm {

/// The ranks of one host, once they have found each other.
struct Meeting {
  /// By local rank: the rank within the whole job. Ascending.
  std::vector<int> ranks;
  /// By local rank; this rank's own entry is empty. The sockets carry notes, and one that closes
  /// tells of a death.
  std::vector<Peer> peers;
  std::shared_ptr<SharedFile> memory;
  /// How many processors the ranks may use between them.
  int processors = 0;
};

/// Connects every pair of this host's ranks by a Unix socket, over which the first hands out the
/// shared memory. Processes of another user or job are turned away. Throws PeerLostError, naming
/// who is missing, after `config.start_timeout`, and MismatchError if the ranks' settings differ.
Meeting meet(const Config& config);

/// The name, in the abstract socket namespace, at which a local rank listens while the job starts.
std::string socket_name(const std::string& job_id, int rank);

}  // namespace roundel::shm
