#include "launch/mpirun/cluster_job.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "core/config.h"
#include "core/ranks.h"
#include "launch/local/rank_environment.h"
#include "launch/local/rendezvous.h"
#include "launch/mpirun/mpirun.h"
#include "launch/mpirun/mpirun_supervisor.h"
#include "launch/mpirun/preflight.h"
#include "launch/mpirun/remote_rank.h"
#include "launch/mpirun/slurm.h"
#include "launch/network.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

namespace fs = std::filesystem;
using Variables = Environment::Variables;

Mpirun require_mpirun(const Environment& environment) {
  if (const auto mpirun = find_mpirun(environment)) return *mpirun;
  throw UsageError(
      "this job needs mpirun, and there is none on PATH or in the Python environment; install one "
      "on every host, for example with `pip install mpich`");
}

/// Also reports a malformed setting once, here, and not from every rank.
Config read_settings(const Environment& environment) {
  return parse_config(environment_with(identity_variables({}, "alone", ""), environment));
}

bool uses_our_ssh(const Job& job, const std::vector<Host>& hosts, const Environment& environment) {
  const bool has_options = job.mpi.ssh.port || !job.mpi.ssh.identity_file.empty();
  if (hosts.size() == 1 && hosts.front().name == own_host_name()) {
    if (has_options)
      fmt::print(stderr, "roundel: ignoring ssh's flags: the job has no other host\n");
    return false;
  }
  if (!chooses_own_ssh(job.mpi.arguments, environment)) {
    return has_options || !in_slurm_allocation(environment);
  }
  if (!has_options) return false;
  throw UsageError(
      "--ssh-port and --ssh-identity-file cannot apply, because --mpi-args or a variable tells "
      "mpirun how to reach the hosts; give the options there");
}

/// Slurm 23.11 and later tell Hydra to use srun, which ssh's flags overrule.
Environment for_chosen_route(const SshOptions& ssh, const Environment& environment) {
  Variables variables = environment.variables();
  if ((ssh.port || !ssh.identity_file.empty()) && in_slurm_allocation(environment)) {
    std::erase_if(variables, [](const auto& entry) {
      return entry.first.find("HYDRA_") != std::string::npos &&
             (entry.second == "slurm" || entry.second == "--external-launcher");
    });
  }
  return Environment(std::move(variables));
}

/// mpirun takes only the allocation's own name for a node, which may not be its host name.
void use_slurms_name(std::vector<Host>& hosts, const Environment& environment) {
  const auto node = environment.get("SLURMD_NODENAME");
  if (!node || hosts.size() == 1 || !in_slurm_allocation(environment)) return;
  for (Host& host : hosts) {
    if (host.name == own_host_name()) host.name = node->value;
  }
}

RemoteRank describe_ranks(const Job& job, const std::vector<Host>& hosts,
                          const Environment& environment) {
  RemoteRank rank;
  rank.command = job.command;
  rank.directory = working_directory(environment);
  for (const Host& host : hosts) rank.slots.push_back(host.slots);
  rank.interfaces = job.mpi.interfaces;
  if (!job.mpi.binding_arguments.empty()) {
    rank.binding = Binding::kByMpirun;
  } else if (!job.bind) {
    rank.binding = Binding::kNone;
  }
  rank.verbose = job.verbose;
  rank.relay = !job.dry_run;
  rank.grace_period = std::chrono::ceil<std::chrono::seconds>(job.grace_period);
  rank.has_result = !job.results.empty();
  return rank;
}

/// A host that is listed under two names gets the sum of their slots, in its first place.
std::vector<Host> without_aliases(const std::vector<Host>& hosts, const Words& identities) {
  if (identities.size() != hosts.size() || std::ranges::count(identities, "") > 0) return hosts;
  std::vector<Host> distinct;
  std::map<std::string, std::size_t> places;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    const auto [place, is_new] = places.emplace(identities[i], distinct.size());
    if (is_new) distinct.push_back({.name = hosts[i].name, .slots = 0});
    distinct[place->second].slots += hosts[i].slots;
  }
  return distinct;
}

Outcome give_up(const std::vector<HostProblem>& problems) {
  Outcome outcome{.status = kBadUsage};
  for (const HostProblem& problem : problems) {
    const std::string message =
        fmt::format("host {}: {}; {}", problem.host, problem.cause, problem.remedy);
    fmt::print(stderr, "roundel: {}\n", message);
    outcome.unusable_hosts.push_back(problem.host);
    outcome.error += (outcome.error.empty() ? "" : "\n") + message;
    if (!problem.is_bad_usage) outcome.status = kFailure;
  }
  return outcome;
}

}  // namespace

std::string working_directory(const Environment& environment) {
  const auto logical = environment.get("PWD");
  std::error_code ignored;
  const bool holds =
      logical && logical->value.starts_with('/') && fs::equivalent(logical->value, ".", ignored);
  return holds ? logical->value : fs::current_path().string();
}

Outcome run_with_mpirun(const Job& job, const std::vector<Host>& listed, const Environment& given) {
  const Environment environment = for_chosen_route(job.mpi.ssh, given);
  Variables added = job.settings;
  added.merge(ssh_agent_variables(job.mpi.ssh));
  const Environment inherited = environment_with(added, environment);
  const Config settings = read_settings(inherited);
  const auto timeout = settings.start_timeout;
  const Mpirun mpirun = require_mpirun(inherited);

  MpirunRequest request;
  request.mpi_arguments = job.mpi.arguments;
  request.binding_arguments = job.mpi.binding_arguments;
  if (uses_our_ssh(job, listed, inherited)) request.ssh_agent = ssh_agent();
  // Without our ssh, only this host can be checked.
  std::vector<Host> asked = listed;
  std::erase_if(asked, [&](const Host& host) {
    return job.dry_run || (request.ssh_agent.empty() && host.name != own_host_name());
  });
  const Survey survey =
      check_hosts(asked, describe_ranks(job, asked, inherited), mpirun.path, inherited, timeout);
  if (!survey.problems.empty()) return give_up(survey.problems);
  const bool has_asked_all = asked.size() == listed.size();

  const std::vector<Host> hosts = without_aliases(listed, survey.identities);
  RemoteRank rank = describe_ranks(job, hosts, inherited);
  if (has_asked_all) rank.threads = survey.threads;
  request.hosts = hosts;
  if (request.ssh_agent.empty()) use_slurms_name(request.hosts, inherited);
  request.own_interface = survey.own_interface;
  if (rank.interfaces.empty()) request.unusable_subnets = survey.unusable_subnets;
  if (const auto own = select_interfaces(local_interfaces(), rank.interfaces); !own.empty()) {
    request.own_interface = own.front();
    request.interfaces = rank.interfaces;
  }
  Rendezvous rendezvous;
  if (has_asked_all || hosts.front().name == own_host_name()) rendezvous = survey.rendezvous;
  // One host's addresses alone do not tell which of them the others can reach.
  if (rendezvous.address.empty() || (!has_asked_all && rank.interfaces.empty())) {
    rendezvous.address = request.hosts.front().name;
  }
  if (hosts.size() == 1) rendezvous.address = kLoopback;
  added.merge(rendezvous_variables(rendezvous, inherited));
  const Environment sent = environment_with(added, environment);
  for (const auto& [name, value] : sent.variables()) {
    if (is_forwarded(name)) request.forwarded.push_back(name);
  }
  request.command = command_for(rank, "rank");

  MpirunCommand command = mpirun_command(mpirun, request, inherited);
  added.merge(command.variables);
  if (job.verbose || job.dry_run) {
    print_command(added, command.arguments, job.dry_run ? stdout : stderr);
  }
  if (job.dry_run) return {};

  std::vector<std::string> host_of_rank;
  for (const Host& host : hosts) host_of_rank.insert(host_of_rank.end(), host.slots, host.name);
  return supervise_mpirun({
      .mpirun =
          {mpirun.path, command.arguments, environment_with(added, environment).variables(), {}},
      .flavour = mpirun.flavour,
      .host_of_rank = host_of_rank,
      .start_timeout = timeout,
      .peer_timeout = settings.peer_timeout,
      .supervision = {.output = job.output,
                      .grace_period = job.grace_period,
                      .prints_summary = settings.summary},
      .results = job.results,
  });
}

}  // namespace roundel::launch
