#pragma once

#include <array>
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

/// Supervises one rank under mpirun, and reports to the launcher in frames on stderr. An error that
/// `prepare` throws is reported as the rank's own. Returns the status to exit with.
///
/// mpirun kills a job outright when a rank leaves early. So after a failure or a request to stop,
/// this stays until a second request, while the launcher stops the other ranks in good order.
int relay_rank(int rank, bool wants_result, const std::function<ProcessSpec()>& prepare);

}  // namespace roundel::launch
