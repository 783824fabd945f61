// What the launcher runs on a job's hosts.

#include <fmt/core.h>

#include "cli/subcommands.h"
#include "launch/elastic/keeper.h"
#include "launch/mpirun/preflight.h"
#include "launch/mpirun/remote_rank.h"
#include "launch/supervisor.h"

namespace roundel::cli {

int rank(Arguments arguments) {
  return launch::run_remote_rank(launch::parse_remote_rank(arguments),
                                 Environment::of_this_process());
}

int probe(Arguments arguments) {
  fmt::print("{}", launch::answer_probe(arguments, Environment::of_this_process()));
  return launch::kSuccess;
}

int keep(Arguments arguments) { return launch::elastic::run_keeper(arguments); }

}  // namespace roundel::cli
