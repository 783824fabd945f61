#pragma once

#include <array>
#include <chrono>
#include <csignal>
#include <functional>

#include "launch/process.h"

namespace roundel::launch {

/// Open MPI keeps the signals that end a job to itself, and gives ranks a second at most. It does
/// pass on these stand-ins, which the relay takes for what they carry.
struct Carrier {
  int signal;
  int stand_in;
};
inline constexpr std::array kCarriers{
    Carrier{.signal = SIGTERM, .stand_in = SIGALRM},
    Carrier{.signal = SIGINT, .stand_in = SIGVTALRM},
    Carrier{.signal = SIGTSTP, .stand_in = SIGPROF},
};

/// Every mpirun passes it on. Once the rank has been told to stop, it means "kill it"; once the
/// rank has ended, "leave".
inline constexpr int kReleaseSignal = SIGUSR1;

/// Supervises one rank under mpirun, and reports to the launcher in frames on stderr. An error that
/// `prepare` throws is reported as the rank's own. Returns the status to exit with.
///
/// When a rank leaves, mpirun may kill the others outright, or drop output that it has not passed
/// on. So this stays, for a while, until the launcher has heard from all and sends
/// `kReleaseSignal`.
int relay_rank(int rank, bool wants_result, std::chrono::seconds grace_period,
               const std::function<ProcessSpec()>& prepare);

}  // namespace roundel::launch
