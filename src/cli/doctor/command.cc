#include <fmt/format.h>

#include "cli/arguments.h"
#include "cli/doctor/checks.h"
#include "cli/host_flags.h"
#include "cli/knobs.h"
#include "cli/subcommands.h"
#include "core/ranks.h"
#include "launch/local/rank_environment.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::cli {

int examine(Arguments arguments) {
  doctor::Visit visit{
      .environment =
          Environment(launch::without_identity(Environment::of_this_process().variables())),
  };
  FlagSet flags("roundel doctor",
                "Report what is installed, what works, and the remedy for what does not.\n"
                "The exit status is 1 if a line says FAIL.",
                FlagSet::Syntax::kLauncher);
  Words rest;
  flags.add_positionals("", &rest);
  add_reach_flags(flags, visit.hosts, visit.mpi);
  flags.add_option(
      "--start-timeout", "SECONDS",
      [&](const std::string& text) {
        visit.timeout = parse_seconds({.text = text, .name = "--start-timeout"});
        if (visit.timeout.count() == 0) throw UsageError("--start-timeout must be more than 0");
      },
      "Time for the hosts to answer, and for ranks to meet; 30 by default");
  flags.add_switch(
      "--no-frameworks", [&] { visit.loads_frameworks = false; },
      "List the frameworks, and save the seconds that loading them takes");
  if (!flags.parse(arguments)) return launch::kSuccess;
  if (!rest.empty()) {
    throw UsageError(fmt::format("unexpected {}; hosts follow -H, as in `roundel doctor -H a,b`",
                                 shown(rest.front())));
  }

  doctor::Findings findings;
  doctor::Findings::begin("Software");
  doctor::check_software(visit, findings);
  const auto mpirun = doctor::check_mpi(visit, findings);
  doctor::Findings::begin("This host, " + own_host_name());
  doctor::check_machine(findings);
  doctor::check_local_job(visit, findings);
  if (visit.hosts) {
    doctor::Findings::begin("Hosts");
    doctor::check_cluster(visit, mpirun, findings);
  }
  return findings.conclude();
}

}  // namespace roundel::cli
