#include "launch/mpirun/preflight.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "core/hash.h"
#include "core/host_identity.h"
#include "core/ranks.h"
#include "core/text.h"
#include "launch/capture.h"
#include "launch/local/placement.h"
#include "launch/mpirun/ssh.h"
#include "launch/process.h"
#include "launch/supervisor.h"
#include "os/cpu_quota.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

/// Starts each line of an answer, which a login script may surround with its own.
constexpr std::string_view kFact = "roundel-probe";
constexpr int kSshFailed = 255;
constexpr int kNotExecutable = 126;
constexpr int kNotFound = 127;

struct Remedy {
  /// A part of what ssh or the probe has said.
  std::string_view sign;
  /// The host's name takes the place of {0}.
  std::string_view text;
};

constexpr std::array kSshRemedies{
    Remedy{"Permission denied",
           "`ssh {0}` must work without a password: run `ssh-copy-id {0}`, or name a key with -i"},
    Remedy{"Could not resolve", "correct the name, add it to /etc/hosts, or give its address"},
    Remedy{"Connection refused", "start sshd there, or give its port with -p"},
    Remedy{"Host key verification",
           "run `ssh {0}` to see why; if the host was reinstalled, `ssh-keygen -R {0}`"},
    Remedy{"", "check that the host is up, and that `ssh {0}` works without a password"},
};

constexpr std::array kProbeRemedies{
    Remedy{"cannot enter", "create or mount it there, or start from a folder that every host has"},
    Remedy{"cannot run", "put the program at the same path on every host"},
    Remedy{"no network interface", "add one of those to --network-interfaces"},
    Remedy{"there is no", "install the same MPI at that path on every host"},
    Remedy{"", "install the same version of Roundel at the same path on every host"},
};

Words probe_command(const Host& host, RemoteRank rank, const std::string& mpirun,
                    const Environment& environment) {
  rank.slots = {host.slots};
  rank.command = {rank.command.front(), mpirun};
  return on_host(host.name, command_for(rank, "probe"), environment);
}

std::string last_line(const Captured& answer) {
  const std::string line = one_line(trim(split(trim(answer.error), '\n').back()));
  if (line.empty()) return fmt::format("status {}, and no message", answer.status.value_or(0));
  return line.starts_with("roundel: ") ? line.substr(line.find(' ') + 1) : line;
}

std::string remedy_for(std::span<const Remedy> remedies, const std::string& said,
                       const std::string& host) {
  const auto found = std::ranges::find_if(
      remedies, [&](const Remedy& remedy) { return said.find(remedy.sign) != std::string::npos; });
  return fmt::format(fmt::runtime(found->text), host);
}

std::vector<Words> facts_in(const Captured& answer) {
  std::vector<Words> facts;
  for (const std::string& line : split(answer.output, '\n')) {
    Words words = split(line, ' ');
    if (words.size() == 4 && words[0] == kFact) facts.emplace_back(words.begin() + 1, words.end());
  }
  return facts;
}

std::optional<HostProblem> diagnose(const std::string& host, const Captured& answer,
                                    std::chrono::milliseconds timeout) {
  if (!answer.status) {
    return {{host,
             fmt::format("no answer over ssh within {} s",
                         std::chrono::duration<double>(timeout).count()),
             "check that it is up and that no firewall drops ssh, or raise --start-timeout"}};
  }
  const std::string said = last_line(answer);
  if (answer.status == kSshFailed) {
    return {{host, "cannot be reached: " + said, remedy_for(kSshRemedies, said, host)}};
  }
  const std::string reinstall(kProbeRemedies.back().text);
  if (answer.status == kNotFound || answer.status == kNotExecutable) {
    return {{host, fmt::format("cannot run {}: {}", this_executable().string(), said), reinstall,
             true}};
  }
  if (answer.status != 0) {
    return {{host, said, remedy_for(kProbeRemedies, said, host), answer.status == kBadUsage}};
  }
  std::string version = "of an unknown version";
  for (const Words& fact : facts_in(answer)) {
    if (fact[0] == "version") version = one_line(fact[1]);
  }
  if (version == ROUNDEL_VERSION) return std::nullopt;
  return {{host, fmt::format("Roundel is {} there and {} here", version, ROUNDEL_VERSION),
           reinstall, true}};
}

/// Empty if the host has not told that fact.
std::string fact_in(const Captured& answer, std::string_view name) {
  const std::vector<Words> facts = facts_in(answer);
  const auto found =
      std::ranges::find_if(facts, [&](const Words& fact) { return fact[0] == name; });
  return found == facts.end() ? "" : (*found)[1];
}

/// The best of the host's addresses is one that the user chose, then one in a subnet that all hosts
/// are in, then the one at which ssh reached it, or at which `own` is reached.
Rendezvous rendezvous_at(const Captured& answer, const std::set<std::string>& shared_subnets,
                         const std::optional<Interface>& own) {
  Rendezvous rendezvous{.address = fact_in(answer, "chosen"),
                        .port = whole_number(fact_in(answer, "port")).value_or(0)};
  if (!rendezvous.address.empty()) return rendezvous;
  std::string reached_at = fact_in(answer, "called");
  if (reached_at.empty() && own) reached_at = own->address;
  std::pair<bool, bool> best{};
  for (const Words& fact : facts_in(answer)) {
    const std::pair merit(shared_subnets.contains(fact[2]), fact[1] == reached_at);
    if (fact[0] != "address" || merit <= best) continue;
    best = merit;
    rendezvous.address = fact[1];
  }
  return rendezvous;
}

/// `owners` has a host's name for each address. The caller is somebody else behind a jump host, and
/// of no use to Hydra over IPv6.
std::optional<Interface> find_own_interface(const std::set<std::string>& callers,
                                            const std::set<std::string>& shared_subnets,
                                            const std::map<std::string, std::string>& owners) {
  std::optional<Interface> found;
  for (const Interface& each : local_interfaces()) {
    if (each.subnet.empty() || callers.empty()) continue;
    const bool is_caller = callers.size() == 1 && callers.contains(each.address);
    const bool is_shared =
        shared_subnets.contains(each.subnet) &&
        (!owners.contains(each.address) || owners.at(each.address) == own_host_name());
    if (is_caller || (is_shared && !found)) found = each;
  }
  return found;
}

Survey summarize(const std::vector<Captured>& answers) {
  Survey survey;
  std::set<int> threads;
  std::set<std::string> callers;
  std::set<std::string> unusable;
  std::map<std::string, std::string> owners;
  std::map<std::string, std::set<const Captured*>> members;
  for (const Captured& answer : answers) {
    survey.identities.push_back(fact_in(answer, "identity"));
    std::string host;
    for (const Words& fact : facts_in(answer)) {
      if (fact[0] == "host") {
        host = fact[1];
        threads.insert(whole_number(fact[2]).value_or(1));
      } else if (fact[0] == "caller") {
        callers.insert(fact[1]);
      } else if (fact[0] == "address") {
        members[fact[2]].insert(&answer);
        if (owners.emplace(fact[1], host).first->second != host) unusable.insert(fact[2]);
      }
    }
  }
  if (!threads.empty()) survey.threads = *threads.begin();
  survey.unusable_subnets.assign(unusable.begin(), unusable.end());
  std::set<std::string> shared;
  for (const auto& [subnet, hosts] : members) {
    if (hosts.size() == answers.size() && !unusable.contains(subnet)) shared.insert(subnet);
  }
  survey.own_interface = find_own_interface(callers, shared, owners);
  survey.rendezvous = rendezvous_at(answers.front(), shared, survey.own_interface);
  return survey;
}

}  // namespace

Words on_host(const std::string& host, const Words& command, const Environment& environment) {
  if (host == own_host_name()) return command;
  // env(1) would take a path with "=" in it for an assignment, so a shell comes between.
  Words remote{"env"};
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH"}) {
    if (const auto found = environment.get(name)) remote.push_back(name + ("=" + found->value));
  }
  remote.insert(remote.end(), {"/bin/sh", "-c", R"(exec "$0" "$@")"});
  remote.insert(remote.end(), command.begin(), command.end());
  return {ssh_agent(), host, shell_line(remote)};
}

Survey check_hosts(const std::vector<Host>& hosts, const RemoteRank& rank,
                   const std::string& mpirun, const Environment& environment,
                   std::chrono::milliseconds timeout) {
  if (hosts.empty()) return {};
  std::vector<Words> commands;
  commands.reserve(hosts.size());
  for (const Host& host : hosts) commands.push_back(probe_command(host, rank, mpirun, environment));
  Environment::Variables variables = environment.variables();
  variables.erase("SSH_CONNECTION");  // Tells of the user's own login, not of a probe's.
  const std::vector<Captured> answers = capture_all(commands, Environment(variables), timeout);

  Survey survey;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    if (auto problem = diagnose(hosts[i].name, answers[i], timeout)) {
      survey.problems.push_back(std::move(*problem));
    }
  }
  return survey.problems.empty() ? summarize(answers) : survey;
}

std::string answer_probe(std::span<const std::string> arguments, const Environment& environment) {
  const RemoteRank rank = parse_remote_rank(arguments);
  enter_job(rank, environment);
  if (const std::string& mpirun = rank.command.back(); !mpirun.empty() && !is_program(mpirun)) {
    throw UsageError("there is no " + mpirun);
  }
  const std::vector<Interface> chosen = job_interfaces(rank);

  const int threads = divide_cpus(usable_topology(), rank.slots.front(), cpu_quota()).threads;
  std::string answer = fmt::format("\n{} host {} {}\n", kFact, own_host_name(), threads);
  answer += fmt::format("{} version {} -\n", kFact, ROUNDEL_VERSION);
  answer += fmt::format("{} identity {:016x} -\n", kFact, hash(own_host_identity()));
  answer += fmt::format("{} port {} -\n", kFact, free_port());
  if (!chosen.empty()) answer += fmt::format("{} chosen {} -\n", kFact, chosen.front().address);
  if (const auto connection = environment.get("SSH_CONNECTION")) {
    const Words ends = split(connection->value, ' ');  // Each end's address and port.
    answer += fmt::format("{} caller {} -\n", kFact, ends.front());
    if (ends.size() > 2) answer += fmt::format("{} called {} -\n", kFact, ends[2]);
  }
  for (const Interface& each : local_interfaces()) {
    if (each.subnet.empty() || each.name == "lo") continue;
    answer += fmt::format("{} address {} {}\n", kFact, each.address, each.subnet);
  }
  return answer;
}

}  // namespace roundel::launch
