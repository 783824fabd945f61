#pragma once

// MPI starts once in a process and ends once, so unlike the rest of the engine this is global.

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "roundel/config.h"
#include "transport/point_to_point.h"

namespace roundel::mpi {

/// Opens the launcher's MPI library; see search.h.
void load(const Config& config);

/// Starts MPI, unless Roundel or the program has. Whoever starts it ends it; Roundel does so as the
/// process exits. Returns the launcher's number of ranks. Throws UsageError if MPI is not the
/// launcher's or has ended.
///
/// This and `connect` wait for other ranks inside MPI, which cannot be interrupted. After
/// `config.start_timeout` they say so and end the process.
int start(const Config& config);

/// Whether any thread of the program may call MPI at any time. Does not start it.
bool threads_supported(const Config& config);

/// Joins `members`, which are ranks of the launcher, in a network that numbers them in that order.
/// Leaves each one's `greeting`, of one size, in `greetings`.
std::shared_ptr<PointToPoint> connect(const Config& config, std::span<const int> members,
                                      std::span<const std::byte> greeting,
                                      std::span<std::byte> greetings);

/// Has `leave` called just before MPI ends, if it has been started. It must close its network.
void before_end(std::function<void()> leave);

/// Ends every thread that calls MPI. MPI_Finalize has that done too, but MPICH has stopped
/// releasing its locks by then, and aborts if a call was under way.
void stop_threads();

}  // namespace roundel::mpi
