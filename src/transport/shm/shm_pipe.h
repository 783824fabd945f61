#pragma once

#include <cstddef>
#include <memory>

#include "transport/pipe.h"
#include "transport/shm/host.h"

namespace roundel::shm {

/// The shared memory of all of a host's pipes. Only what two ranks use takes space.
std::size_t bytes_for_pipes(int ranks, std::size_t staging_bytes);

/// `peer` is a local rank, and `offset` where that memory begins.
std::unique_ptr<Pipe> open_pipe(std::shared_ptr<Host> host, int peer, std::size_t offset,
                                std::size_t staging_bytes);

}  // namespace roundel::shm
