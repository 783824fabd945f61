#include "launch/local/local_job.h"

#include <gnu/libc-version.h>

#include <array>
#include <utility>

#include <fmt/format.h>

#include "core/config.h"
#include "core/ranks.h"
#include "launch/local/placement.h"
#include "launch/local/rank_environment.h"
#include "launch/local/rendezvous.h"
#include "os/cpu_quota.h"

namespace roundel::launch {
namespace {

void print_plan(const std::vector<ProcessSpec>& ranks, const Domain& machine,
                const std::optional<std::string>& unbound, const Environment::Variables& tuning) {
  fmt::print(stderr, "roundel: -np {} on {}, CPUs {}\n", ranks.size(), own_host_name(),
             format_cpus(machine.cpus));
  if (unbound) {
    fmt::print(stderr, "roundel: ranks are not bound: {}\n", *unbound);
  } else {
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      fmt::print(stderr, "roundel: rank {} is bound to CPUs {}\n", rank,
                 format_cpus(ranks[rank].cpus));
    }
  }
  for (const auto& [name, value] : tuning) fmt::print(stderr, "roundel: {}={}\n", name, value);
}

}  // namespace

Outcome run_locally(const Job& job, const Environment& given) {
  Environment::Variables inherited = without_identity(given.variables());
  inherited.erase("MASTER_ADDR");  // It may name another host, and rank 0 is on this one.
  const Environment environment(std::move(inherited));
  const std::string program = find_program(job.command.at(0), environment);
  const Domain machine = usable_topology();
  const CpuShares shares = divide_cpus(machine, job.ranks, cpu_quota());
  const auto unbound = job.bind ? reason_not_to_bind(environment, shares) : "--no-bind was given";
  const auto tuning = tuning_variables(environment, shares.threads, gnu_get_libc_version());
  const std::string job_id = random_token();
  Environment::Variables settings = job.settings;
  settings.merge(python_variables(environment));
  settings.merge(rendezvous_variables({.address = kLoopback, .port = free_port()}, environment));

  std::vector<ProcessSpec> ranks;
  for (int rank = 0; rank < job.ranks; ++rank) {
    const Placement placement{
        .rank = rank,
        .size = job.ranks,
        .local_rank = rank,
        .local_size = job.ranks,
    };
    auto variables = identity_variables(placement, job_id, own_host_name());
    variables.merge(torchrun_variables(placement, std::array{job.ranks}));
    if (!job.results.empty()) variables[kResultVariable] = job.results / std::to_string(rank);
    // insert() keeps what is there, so the earlier source wins.
    for (const auto* source : {&std::as_const(settings), &tuning, &environment.variables()}) {
      variables.insert(source->begin(), source->end());
    }
    ranks.push_back({
        .program = program,
        .arguments = job.command,
        .variables = std::move(variables),
        .cpus = unbound ? CpuList() : shares.cpus[rank],
    });
  }
  // A malformed setting is reported once, here, and not by every rank.
  const Config config = parse_config(Environment(ranks.front().variables));
  validate(config);

  if (job.verbose || job.dry_run) print_plan(ranks, machine, unbound, tuning);
  if (job.dry_run) {
    print_command(job.settings, job.command);
    return {};
  }
  return supervise(
      ranks,
      {.output = job.output, .grace_period = job.grace_period, .prints_summary = config.summary});
}

}  // namespace roundel::launch
