#include "launch/job.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/ranks.h"
#include "launch/local/local_job.h"
#include "launch/mpirun/cluster_job.h"
#include "launch/mpirun/slurm.h"
#include "launch/network.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

void mention_unused(const MpiOptions& options) {
  Words flags;
  if (options.ssh.port) flags.emplace_back("--ssh-port");
  if (!options.ssh.identity_file.empty()) flags.emplace_back("--ssh-identity-file");
  if (!options.interfaces.empty()) flags.emplace_back("--network-interfaces");
  if (!options.arguments.empty()) flags.emplace_back("--mpi-args");
  if (!options.binding_arguments.empty()) flags.emplace_back("--binding-args");
  if (flags.empty()) return;
  fmt::print(stderr, "roundel: ignoring {}: without --mpi, a job on this host needs no mpirun\n",
             fmt::join(flags, ", "));
}

HostList named_hosts(const Job& job, const Environment& environment) {
  if (job.hosts) return *job.hosts;
  if (in_slurm_allocation(environment)) return slurm_hosts(environment, job.ranks);
  if (job.ranks > kMaxRanksPerHost) {
    throw UsageError(
        fmt::format("-np on one host must be from 1 to {}, not '{}'; add hosts with -H",
                    kMaxRanksPerHost, job.ranks));
  }
  const int slots = job.ranks_per_host != 0 ? 1 : job.ranks;
  return {.hosts = {{.name = "localhost", .slots = slots}}, .source = "a job without -H"};
}

}  // namespace

HostList available_hosts(Job& job, const Environment& environment) {
  HostList list = named_hosts(job, environment);
  if (job.ranks_per_host != 0) list = take_hosts(list, job.host_count, job.ranks_per_host);
  if (job.ranks == 0 && (job.ranks_per_host != 0 || !job.hosts)) {
    for (const Host& host : list.hosts) job.ranks += host.slots;
  }
  if (job.ranks == 0) {
    throw UsageError("-np is required, as in `roundel run -np 2 python train.py`");
  }
  return list;
}

Outcome run(Job job, const Environment& environment) {
  const HostList list = available_hosts(job, environment);
  const std::string hostname = own_host_name();
  const std::vector<Interface> interfaces = local_interfaces();
  const auto is_local = [&](const std::string& name) {
    return names_host(name, hostname, interfaces);
  };
  const std::vector<Host> hosts = assign_ranks(list, job.ranks, is_local, hostname);
  if (job.mpi.required || hosts.size() > 1 || hosts.front().name != hostname) {
    return run_with_mpirun(job, hosts, environment);
  }
  mention_unused(job.mpi);
  return run_locally(job, environment);
}

void print_command(const Environment::Variables& variables, const Words& command,
                   std::FILE* stream) {
  Words words;
  if (!variables.empty()) words.emplace_back("env");
  for (const auto& [name, value] : variables) words.push_back(fmt::format("{}={}", name, value));
  words.insert(words.end(), command.begin(), command.end());
  fmt::print(stream, "{}\n", shell_line(words));
}

}  // namespace roundel::launch
