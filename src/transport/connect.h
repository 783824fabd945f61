#pragma once

#include <memory>

#include "roundel/config.h"
#include "transport/transport.h"

namespace roundel {

/// Finds the job's other ranks: through `config.store`, which it then lets go of; else through
/// shared memory alone if the launcher says that all are on this host; else through its MPI.
/// Replaces the launcher's placement in `config` with the one among `config.members`, and fills in
/// `config.hosts`.
std::unique_ptr<Transport> connect(Config& config);

/// Where `rank` stands among ranks on the given hosts, which are numbered by their lowest ranks.
Placement place(const std::vector<int>& hosts, int rank);

}  // namespace roundel
