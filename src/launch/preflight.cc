#include "launch/preflight.h"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

#include "launch/capture.h"
#include "launch/cpu_quota.h"
#include "launch/placement.h"
#include "launch/process.h"
#include "launch/ssh.h"
#include "launch/supervisor.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

/// Starts each line of an answer, which a login script may surround with its own.
constexpr std::string_view kFact = "roundel-probe";
constexpr int kSshFailed = 255;
constexpr int kNotFound = 127;

Words probe_command(const Host& host, RemoteRank rank, const std::string& mpirun,
                    const Environment& environment) {
  rank.slots = {host.slots};
  rank.command = {rank.command.front(), mpirun};
  Words probe = command_for(rank, "probe");
  if (host.name == local_hostname()) return probe;
  // env(1) would take a path with "=" in it for an assignment, so a shell comes between.
  Words remote{"env"};
  for (const char* name : {"PATH", "LD_LIBRARY_PATH"}) {
    if (const auto found = environment.get(name)) remote.push_back(name + ("=" + found->value));
  }
  remote.insert(remote.end(), {"/bin/sh", "-c", R"(exec "$0" "$@")"});
  remote.insert(remote.end(), probe.begin(), probe.end());
  return {ssh_agent(), host.name, shell_line(remote)};
}

std::string last_line(const Captured& answer) {
  std::string line(trim(split(trim(answer.error), '\n').back()));
  return line.starts_with("roundel: ") ? line.substr(line.find(' ') + 1) : line;
}

std::string diagnose(const std::string& host, const Captured& answer,
                     std::chrono::milliseconds timeout) {
  if (!answer.status) {
    return fmt::format("host {} did not answer over ssh within {} s; see --start-timeout", host,
                       std::chrono::duration<double>(timeout).count());
  }
  if (answer.status == kSshFailed) {
    return fmt::format("cannot reach host {}, where `ssh {}` must work without a password: {}",
                       host, host, last_line(answer));
  }
  if (answer.status == kNotFound) {
    return fmt::format("host {} cannot run {}; install Roundel at that path on every host: {}",
                       host, this_executable().string(), last_line(answer));
  }
  return fmt::format("host {}: {}", host, last_line(answer));
}

std::vector<Words> facts_in(const Captured& answer) {
  std::vector<Words> facts;
  for (const std::string& line : split(answer.output, '\n')) {
    Words words = split(line, ' ');
    if (words.size() == 4 && words[0] == kFact) facts.emplace_back(words.begin() + 1, words.end());
  }
  return facts;
}

Survey summarize(const std::vector<Captured>& answers) {
  Survey survey;
  std::set<int> threads;
  std::set<std::string> callers;
  std::set<std::string> unusable;
  std::map<std::string, std::string> owners;
  std::map<std::string, std::set<const Captured*>> members;
  for (const Captured& answer : answers) {
    std::string host;
    for (const Words& fact : facts_in(answer)) {
      if (fact[0] == "host") {
        host = fact[1];
        threads.insert(whole_number(fact[2]).value_or(1));
      } else if (fact[0] == "caller") {
        callers.insert(fact[1]);
      } else {
        members[fact[2]].insert(&answer);
        if (owners.emplace(fact[1], host).first->second != host) unusable.insert(fact[2]);
      }
    }
  }
  if (!threads.empty()) survey.threads = *threads.begin();
  survey.unusable_subnets.assign(unusable.begin(), unusable.end());
  // The caller is somebody else behind a jump host, and of no use to Hydra over IPv6.
  for (const Interface& each : local_interfaces()) {
    if (each.subnet.empty() || callers.empty()) continue;
    const bool is_caller = callers.size() == 1 && callers.contains(each.address);
    const bool is_shared =
        members[each.subnet].size() == answers.size() && !unusable.contains(each.subnet) &&
        (!owners.contains(each.address) || owners[each.address] == local_hostname());
    if (is_caller || (is_shared && !survey.own_interface)) survey.own_interface = each;
  }
  return survey;
}

}  // namespace

Survey check_hosts(const std::vector<Host>& hosts, const RemoteRank& rank,
                   const std::string& mpirun, const Environment& environment,
                   std::chrono::milliseconds timeout) {
  std::vector<Words> commands;
  commands.reserve(hosts.size());
  for (const Host& host : hosts) commands.push_back(probe_command(host, rank, mpirun, environment));
  Environment::Variables variables = environment.variables();
  variables.erase("SSH_CONNECTION");  // Tells of the user's own login, not of a probe's.
  const std::vector<Captured> answers = capture_all(commands, Environment(variables), timeout);

  Survey survey;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    if (answers[i].status == 0) continue;
    survey.problems.push_back({
        .host = hosts[i].name,
        .message = diagnose(hosts[i].name, answers[i], timeout),
        .is_bad_usage = answers[i].status == kBadUsage || answers[i].status == kNotFound,
    });
  }
  return survey.problems.empty() ? summarize(answers) : survey;
}

std::string answer_probe(std::span<const std::string> arguments, const Environment& environment) {
  const RemoteRank rank = parse_remote_rank(arguments);
  enter_job(rank, environment);
  if (!is_program(rank.command.back())) {
    throw UsageError(fmt::format("there is no {}; install the same MPI at that path on every host",
                                 rank.command.back()));
  }
  job_interfaces(rank);

  const int threads = divide_cpus(usable_topology(), rank.slots.front(), cpu_quota()).threads;
  std::string answer = fmt::format("\n{} host {} {}\n", kFact, local_hostname(), threads);
  if (const auto connection = environment.get("SSH_CONNECTION")) {
    answer += fmt::format("{} caller {} -\n", kFact, split(connection->value, ' ').front());
  }
  for (const Interface& each : local_interfaces()) {
    if (each.subnet.empty() || each.name == "lo") continue;
    answer += fmt::format("{} address {} {}\n", kFact, each.address, each.subnet);
  }
  return answer;
}

}  // namespace roundel::launch
