#pragma once

// PyTorch's own back ends meet at a server in rank 0, which MASTER_ADDR and MASTER_PORT name.

#include <string>

#include "core/environment.h"

namespace roundel::launch {

inline constexpr const char* kLoopback = "127.0.0.1";

struct Rendezvous {
  std::string address;
  /// 0 if rank 0's host could not be asked for a free one.
  int port = 0;
};

/// A TCP port that nothing on this host uses now. It lies below those that the kernel hands out, so
/// that no connection takes it before rank 0 does.
int free_port();

/// MASTER_ADDR and MASTER_PORT, but for those that `user` has set.
Environment::Variables rendezvous_variables(const Rendezvous& rendezvous, const Environment& user);

}  // namespace roundel::launch
