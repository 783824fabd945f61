// `roundel-ssh`: what mpirun starts in the place of ssh. See launch/mpirun/ssh.h.

#include <exception>
#include <tuple>

#include "launch/mpirun/ssh.h"
#include "launch/process.h"
#include "launch/supervisor.h"

int main(int argc, char** argv) {
  namespace launch = roundel::launch;
  try {
    const auto environment = roundel::Environment::of_this_process();
    const roundel::Words command = launch::ssh_command({argv + 1, argv + argc}, environment);
    launch::become(
        {launch::find_program("ssh", environment), command, environment.variables(), {}});
  } catch (const std::exception& error) {
    std::ignore = launch::report_error(error);
    return 255;  // As ssh does for a failure of its own.
  }
}
