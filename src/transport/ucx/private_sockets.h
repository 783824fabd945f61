#pragma once

// Peers learn of a rank's death from its sockets closing, which a surviving data-loader worker
// would prevent. UCX does not say which sockets are its own, but each has a listener's address at
// one end.

#include <set>
#include <string>

namespace roundel::ucx {

/// Each is the bytes of a `sockaddr`.
using SocketAddresses = std::set<std::string>;

/// Where this process listens for TCP.
SocketAddresses own_listeners();

/// While this lives, a forked child loses its copy of every socket with an end at one of these.
class PrivateSockets {
 public:
  explicit PrivateSockets(SocketAddresses listeners);
  PrivateSockets(const PrivateSockets&) = delete;
  PrivateSockets& operator=(const PrivateSockets&) = delete;
  ~PrivateSockets();

 private:
  SocketAddresses listeners_;
};

}  // namespace roundel::ucx
