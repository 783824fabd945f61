// The checks that start real jobs, by the same `roundel run` as the user's.

#include <algorithm>
#include <set>
#include <sstream>

#include <fmt/format.h>

#include "cli/doctor/checks.h"
#include "cli/inventory.h"
#include "core/ranks.h"
#include "launch/mpirun/cluster_job.h"
#include "launch/mpirun/preflight.h"
#include "launch/network.h"
#include "launch/process.h"
#include "roundel/errors.h"

namespace roundel::cli::doctor {
namespace {

using launch::Captured;
using launch::Host;

constexpr int kLinesOfError = 6;
/// A link that is this many times slower than the best is worth a warning.
constexpr int kSlowLink = 4;

std::string exchange_program() {
  return launch::this_executable().replace_filename(kExchangeProgram);
}

Words job_command(const Visit& visit, const std::vector<Host>& hosts, const Words& flags,
                  const std::string& task) {
  Words entries;
  int ranks = 0;
  for (const Host& host : hosts) {
    const bool is_ipv6 = launch::is_ipv6_address(host.name);
    entries.push_back(
        fmt::format("{}:{}", is_ipv6 ? "[" + host.name + "]" : host.name, host.slots));
    ranks += host.slots;
  }
  Words command{
      launch::this_executable(),
      "run",
      "--no-prefix",
      fmt::format("--np={}", ranks),
      fmt::format("--hosts={}", fmt::join(entries, ",")),
      fmt::format("--start-timeout={}", std::chrono::duration<double>(visit.timeout).count())};
  command.insert(command.end(), flags.begin(), flags.end());
  command.insert(command.end(), {exchange_program(), task});
  return command;
}

Words reach_flags(const launch::MpiOptions& mpi) {
  Words flags{"--mpi-args=" + shell_line(mpi.arguments)};
  if (mpi.ssh.port) flags.push_back(fmt::format("--ssh-port={}", *mpi.ssh.port));
  if (!mpi.ssh.identity_file.empty())
    flags.push_back("--ssh-identity-file=" + mpi.ssh.identity_file);
  for (const std::string& choice : mpi.interfaces) flags.push_back("--network-interface=" + choice);
  return flags;
}

/// The launcher's three stages each have the timeout, and then every link is measured in turn.
std::vector<Captured> run_jobs(const Visit& visit, const std::vector<Words>& commands,
                               std::size_t hosts = 1) {
  // The user's timeline must not be replaced by the doctor's.
  Environment::Variables variables = visit.environment.variables();
  for (const char* name : {"ROUNDEL_TIMELINE", "HOROVOD_TIMELINE"}) variables.erase(name);
  return launch::capture_all(
      commands, Environment(variables),
      3 * visit.timeout + std::chrono::seconds(10) * static_cast<int>(hosts));
}

struct Speed {
  double seconds = 0;
  double bytes_per_second = 0;
};

/// That of all ranks together, and then of rank 0 with each other one, if there are more than two.
std::vector<Speed> speeds_in(const Captured& answer) {
  std::vector<Speed> speeds;
  for (const std::string& line : split(answer.output, '\n')) {
    std::istringstream words(line);
    std::string mark;
    Speed speed;
    if (words >> mark >> speed.seconds >> speed.bytes_per_second && mark == "roundel-speed") {
      speeds.push_back(speed);
    }
  }
  return answer.status == 0 ? speeds : std::vector<Speed>();
}

std::string describe(const Speed& speed) {
  return fmt::format("latency {:.1f} us, bandwidth {:.1f} MB/s", speed.seconds * 1e6,
                     speed.bytes_per_second / 1e6);
}

std::string_view name_of(launch::MpiFlavour flavour) {
  if (launch::is_open_mpi(flavour)) return "Open MPI";
  return flavour == launch::MpiFlavour::kMpich ? "MPICH" : "Intel MPI";
}

/// One rank on each machine, so that what is measured is the network.
std::vector<Host> machines_of(const launch::HostList& list) {
  int slots = 0;
  launch::HostList single = list;
  for (Host& host : single.hosts) slots += host.slots = 1;
  const std::string hostname = own_host_name();
  const auto interfaces = launch::local_interfaces();
  const auto is_local = [&](const std::string& name) {
    return launch::names_host(name, hostname, interfaces);
  };
  std::vector<Host> hosts = launch::assign_ranks(single, slots, is_local, hostname);
  for (Host& host : hosts) host.slots = 1;
  return hosts;
}

bool has_other_hosts(const Visit& visit) {
  return visit.hosts && std::ranges::any_of(machines_of(*visit.hosts), [](const Host& host) {
           return host.name != own_host_name();
         });
}

/// Runs the launcher's own checks, and returns the hosts that pass.
std::vector<Host> check_reach(const Visit& visit, std::vector<Host> hosts,
                              const std::string& mpirun, const Environment& environment,
                              Findings& findings) {
  launch::RemoteRank rank;
  rank.command = {exchange_program()};
  rank.directory = launch::working_directory(environment);
  rank.interfaces = visit.mpi.interfaces;
  const launch::Survey survey = check_hosts(hosts, rank, mpirun, environment, visit.timeout);
  for (const launch::HostProblem& problem : survey.problems) {
    findings.fail(problem.host, problem.cause, problem.remedy);
    std::erase_if(hosts, [&](const Host& host) { return host.name == problem.host; });
  }
  return hosts;
}

Words differences(const Inventory& here, const Inventory& there) {
  std::set<std::string> names;
  for (const Inventory* inventory : {&here, &there}) {
    for (const auto& [name, version] : *inventory) names.insert(name);
  }
  const auto version = [](const Inventory& inventory, const std::string& name) {
    return inventory.contains(name) ? inventory.at(name) : "missing";
  };
  Words found;
  for (const std::string& name : names) {
    if (version(here, name) == version(there, name)) continue;
    found.push_back(
        fmt::format("{} is {} there and {} here", name, version(there, name), version(here, name)));
  }
  return found;
}

void compare_versions(const Visit& visit, const std::vector<Host>& hosts, const std::string& mpirun,
                      const Environment& environment, Findings& findings) {
  // One connection asks for both. mpirun's version is its first number with a dot.
  Words ask{
      "/bin/sh", "-c",
      R"(echo roundel-has mpirun $("$0" --version 2>&1 | grep -Eo '[0-9]+(\.[0-9]+)+' | head -n 1); exec "$@")",
      mpirun.empty() ? "true" : mpirun};
  const Words list = inventory_command(environment);
  ask.insert(ask.end(), list.begin(), list.end());
  std::vector<Words> commands{ask};
  for (const Host& host : hosts) commands.push_back(launch::on_host(host.name, ask, environment));
  const auto answers = launch::capture_all(commands, environment, 2 * visit.timeout);

  const Inventory here = parse_inventory(answers.front().output);
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    const Inventory there = parse_inventory(answers[i + 1].output);
    if (here.contains("python") && !there.contains("python")) {
      findings.fail(hosts[i].name,
                    fmt::format("cannot run {}: {}", list.front(), failure_of(answers[i + 1])),
                    "install the same Python environment at that path on every host");
    } else if (const Words found = differences(here, there); !found.empty()) {
      findings.fail(hosts[i].name, fmt::format("{}", fmt::join(found, "\n")),
                    "install the same versions on every host");
    } else {
      Findings::works(hosts[i].name, "answers, and has the same paths and versions");
    }
  }
}

constexpr std::string_view kNetworkRemedy =
    "let the hosts reach each other on all TCP ports, with one MTU; if they have several networks, "
    "name the one that they share in --network-interfaces";

/// Tries the first host with each other one, to tell which of them spoils the job.
void find_bad_links(const Visit& visit, const std::vector<Host>& hosts, Findings& findings) {
  std::vector<Words> commands;
  for (const Host& host : std::span(hosts).subspan(1)) {
    commands.push_back(job_command(visit, {hosts[0], host}, reach_flags(visit.mpi), "measure"));
  }
  const auto answers = run_jobs(visit, commands, hosts.size());
  for (std::size_t i = 1; i < hosts.size(); ++i) {
    const std::string pair = fmt::format("{} - {}", hosts[0].name, hosts[i].name);
    if (answers[i - 1].status == 0) {
      Findings::works(pair, "these two can run an allreduce");
    } else {
      findings.fail(pair, failure_of(answers[i - 1]), kNetworkRemedy);
    }
  }
}

void measure_network(const Visit& visit, const std::vector<Host>& hosts, Findings& findings) {
  const Words command = job_command(visit, hosts, reach_flags(visit.mpi), "measure");
  const Captured answer = run_jobs(visit, {command}, hosts.size()).front();
  const std::vector<Speed> speeds = speeds_in(answer);
  if (speeds.empty()) {
    findings.fail("Allreduce", failure_of(answer, kLinesOfError), kNetworkRemedy);
    if (hosts.size() > 2) find_bad_links(visit, hosts, findings);
    return;
  }
  const std::string who =
      hosts.size() > 1 ? fmt::format("{} hosts", hosts.size()) : "2 ranks on " + hosts[0].name;
  Findings::works("Allreduce", fmt::format("{}: {}", who, describe(speeds[0])));
  const double best = std::ranges::max(speeds, {}, &Speed::bytes_per_second).bytes_per_second;
  for (std::size_t i = 1; i < std::min(speeds.size(), hosts.size()); ++i) {
    const std::string pair = fmt::format("{} - {}", hosts[0].name, hosts[i].name);
    if (speeds[i].bytes_per_second * kSlowLink >= best) {
      Findings::works(pair, describe(speeds[i]));
      continue;
    }
    findings.warn(pair, describe(speeds[i]) + "; every step will wait for this link",
                  fmt::format("check the cable, the link speed and the load of {}, or leave it out",
                              hosts[i].name));
  }
}

}  // namespace

void check_local_job(const Visit& visit, Findings& findings) {
  if (!has_sound_settings(visit)) return Findings::absent("Allreduce", kNotTried);
  const Words command = job_command(visit, {{.name = "localhost", .slots = 2}}, {}, "measure");
  const Captured answer = run_jobs(visit, {command}).front();
  if (const std::vector<Speed> speeds = speeds_in(answer); !speeds.empty()) {
    return Findings::works("Allreduce", "2 ranks in shared memory: " + describe(speeds[0]));
  }
  findings.fail("Allreduce", failure_of(answer, kLinesOfError),
                "cure the lines above first; a sandbox must allow memfd_create and Unix sockets");
}

void check_shared_gpu(const Visit& visit, Findings& findings) {
  constexpr std::string_view kSubject = "Shared GPU";
  const Words command = job_command(visit, {{.name = "localhost", .slots = 2}}, {}, "share-gpu");
  const Captured answer = run_jobs(visit, {command}).front();
  if (answer.output.find("roundel-launches 1 0") != std::string::npos) {
    return Findings::works(kSubject, "ranks on one GPU use CUDA IPC, whose self-test has passed");
  }
  if (answer.output.find("roundel-launches 0 1") != std::string::npos) {
    return Findings::works(kSubject, "ranks on one GPU use NCCL, for which they pose as hosts");
  }
  findings.warn(kSubject, failure_of(answer),
                "give each rank a GPU; or free the GPU's memory, and let a container's ranks share "
                "its IPC and PID namespaces");
}

std::optional<launch::Mpirun> check_mpi(const Visit& visit, Findings& findings) {
  const bool is_needed = has_other_hosts(visit);
  const auto complain = [&](const std::string& text, std::string_view remedy) {
    if (is_needed) return findings.fail("MPI", text, remedy);
    findings.warn("MPI", text + "\nA job on one host needs no MPI.", remedy);
  };
  constexpr std::string_view kInstall = "`pip install mpich` on every host";
  std::optional<launch::Mpirun> mpirun;
  try {
    mpirun = launch::find_mpirun(visit.environment);
  } catch (const UsageError& error) {
    complain(error.what(), fmt::format("name a working mpirun in ROUNDEL_MPIRUN, or {}", kInstall));
    return std::nullopt;
  }
  if (!mpirun) {
    if (is_needed) {
      complain("there is no mpirun on PATH or in the Python environment", kInstall);
    } else {
      Findings::absent("MPI", fmt::format("none; for more than one host, {}", kInstall));
    }
    return std::nullopt;
  }
  const std::string what =
      fmt::format("{} {} at {}", name_of(mpirun->flavour), mpirun->version, mpirun->path.string());
  const Words flags{"--mpi", reach_flags(visit.mpi).front()};
  const Words command = job_command(visit, {{.name = "localhost", .slots = 2}}, flags, "start-mpi");
  if (!has_sound_settings(visit)) {
    Findings::absent("MPI", fmt::format("{}; {}", what, kNotTried));
  } else if (const Captured answer = run_jobs(visit, {command}).front(); answer.status != 0) {
    complain(fmt::format("{} cannot start two ranks:\n{}", what, failure_of(answer, kLinesOfError)),
             "set ROUNDEL_MPI_LIBRARY to this mpirun's library, or name another mpirun in "
             "ROUNDEL_MPIRUN");
  } else {
    Findings::works("MPI", what + "; it starts two ranks");
  }
  return mpirun;
}

void check_cluster(const Visit& visit, const std::optional<launch::Mpirun>& mpirun,
                   Findings& findings) {
  std::vector<Host> hosts = machines_of(visit.hosts.value_or(launch::HostList()));
  Environment::Variables variables = launch::ssh_agent_variables(visit.mpi.ssh);
  variables.merge(Environment::Variables(visit.environment.variables()));
  const Environment environment(variables);
  if (launch::chooses_own_ssh(visit.mpi.arguments, environment)) {
    Findings::absent("ssh", "not checked: mpirun has been told its own way to reach the hosts");
  } else {
    const std::string path = mpirun ? mpirun->path.string() : "";
    hosts = check_reach(visit, hosts, path, environment, findings);
    compare_versions(visit, hosts, path, environment, findings);
  }
  if (hosts.size() == 1 && hosts[0].name != own_host_name()) hosts[0].slots = 2;
  if (mpirun && !hosts.empty() && (hosts.size() > 1 || hosts[0].slots > 1)) {
    measure_network(visit, hosts, findings);
  } else {
    Findings::absent("Allreduce", "not run: it needs MPI and another host that answers");
  }
}

}  // namespace roundel::cli::doctor
