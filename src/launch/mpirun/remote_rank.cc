#include "launch/mpirun/remote_rank.h"

#include <gnu/libc-version.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include <fmt/format.h>

#include "core/ranks.h"
#include "launch/hosts.h"
#include "launch/local/placement.h"
#include "launch/local/rank_environment.h"
#include "launch/mpirun/mpirun.h"
#include "launch/mpirun/rank_relay.h"
#include "launch/process.h"
#include "os/cpu_quota.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

using Variables = Environment::Variables;

// mpirun would take options that start with a hyphen, and "--" too, for its own.
constexpr std::string_view kCommandFollows = "exec";
// Hydra may crash on a thousand arguments, so the later ones travel joined. `armor` leaves no "~".
constexpr std::size_t kMostSeparateWords = 200;
constexpr std::size_t kMostJoinedBytes = std::size_t{32} << 10U;
constexpr char kJoint = '~';

int require_number(std::string_view text) {
  if (const auto number = whole_number(text)) return *number;
  throw UsageError(fmt::format("{} is not a whole number", shown(text)));
}

void apply_setting(RemoteRank& rank, const std::string& key, const std::string& value) {
  if (key == "directory") {
    rank.directory = value;
  } else if (key == "slots") {
    for (const std::string& count : split(value, ',')) rank.slots.push_back(require_number(count));
  } else if (key == "interfaces") {
    rank.interfaces = split(value, ',');
  } else if (key == "binding") {
    rank.binding = value == "none" ? Binding::kNone : Binding::kByMpirun;
  } else if (key == "threads") {
    rank.threads = require_number(value);
  } else if (key == "verbose") {
    rank.verbose = true;
  } else if (key == "relay") {
    rank.relay = true;
    rank.grace_period = std::chrono::seconds(require_number(value));
  } else if (key == "result") {
    rank.has_result = true;
  } else {
    throw UsageError(fmt::format("unknown setting {}; every host needs the same version of Roundel",
                                 shown(key)));
  }
}

int from_mpirun(const Environment& environment, std::string_view open_mpi, std::string_view hydra) {
  for (const std::string_view variable : {open_mpi, hydra}) {
    if (const auto found = environment.get(variable)) return require_number(found->value);
  }
  throw UsageError("this subcommand is for mpirun to start; use `roundel run`");
}

Variables interface_variables(const RemoteRank& rank, const Environment& environment) {
  Words names;
  for (const Interface& each : job_interfaces(rank)) names.push_back(each.name);
  if (names.empty()) return {};
  const std::string list = fmt::format("{}", fmt::join(names, ","));
  Variables variables{
      {"FI_TCP_IFACE", names.front()},
      {"UCX_NET_DEVICES", list},
      {"NCCL_SOCKET_IFNAME", list},
      {"GLOO_SOCKET_IFNAME", list},
  };
  if (!environment.get("OMPI_MCA_btl_tcp_if_exclude"))
    variables["OMPI_MCA_btl_tcp_if_include"] = list;
  return variables;
}

CpuShares share_cpus(const RemoteRank& rank, int local_size) {
  const Domain usable = usable_topology();
  // If mpirun has bound this rank to a part of the host, as large a part of the ranks shares it.
  const auto all = std::max(sysconf(_SC_NPROCESSORS_ONLN), std::ssize(usable.cpus));
  const auto sharing = (local_size * std::ssize(usable.cpus) + all - 1) / all;
  const int ranks = rank.binding == Binding::kByMpirun ? static_cast<int>(sharing) : local_size;
  CpuShares shares = divide_cpus(usable, ranks, cpu_quota());
  if (rank.threads > 0) shares.threads = std::min(shares.threads, rank.threads);
  return shares;
}

ProcessSpec prepare(const RemoteRank& rank, int number, const Environment& environment) {
  ProcessSpec spec{enter_job(rank, environment), rank.command, {}, {}};
  // The user's arguments to mpirun may have placed the ranks otherwise.
  Placement placement = place_rank(rank.slots, number);
  placement.local_rank = from_mpirun(environment, "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID");
  placement.local_size = from_mpirun(environment, "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS");

  const CpuShares shares = share_cpus(rank, placement.local_size);
  if (rank.binding == Binding::kOurs && !reason_not_to_bind(environment, shares)) {
    spec.cpus = shares.cpus.at(placement.local_rank);
  }
  // merge() keeps what is there, so the earlier source wins.
  spec.variables = identity_variables(placement, "", own_host_name());
  spec.variables.merge(torchrun_variables(placement, rank.slots));
  // A rank that fails then just exits, and does not have MPI kill the others.
  if (rank.relay) spec.variables["ROUNDEL_SUPERVISED"] = "1";
  spec.variables["PWD"] = rank.directory;
  spec.variables.merge(python_variables(environment));
  spec.variables.merge(tuning_variables(environment, shares.threads, gnu_get_libc_version()));
  spec.variables.merge(Variables(environment.variables()));
  spec.variables.merge(interface_variables(rank, environment));
  spec.variables.erase(kLastVariable);
  if (rank.verbose) {
    fmt::print(stderr, "roundel: rank {} on {} has CPUs {} and OMP_NUM_THREADS={}\n", number,
               own_host_name(), format_cpus(spec.cpus.empty() ? usable_topology().cpus : spec.cpus),
               spec.variables.at("OMP_NUM_THREADS"));
  }
  return spec;
}

}  // namespace

Words command_for(const RemoteRank& rank, const std::string& subcommand) {
  Words settings{"directory=" + rank.directory,
                 fmt::format("slots={}", fmt::join(rank.slots, ","))};
  if (!rank.interfaces.empty()) {
    settings.push_back(fmt::format("interfaces={}", fmt::join(rank.interfaces, ",")));
  }
  if (rank.binding != Binding::kOurs) {
    settings.emplace_back(rank.binding == Binding::kNone ? "binding=none" : "binding=mpirun");
  }
  if (rank.threads > 0) settings.push_back(fmt::format("threads={}", rank.threads));
  if (rank.verbose) settings.emplace_back("verbose");
  if (rank.relay) settings.push_back(fmt::format("relay={}", rank.grace_period.count()));
  if (rank.has_result) settings.emplace_back("result");
  settings.emplace_back(kCommandFollows);
  settings.insert(settings.end(), rank.command.begin(), rank.command.end());

  Words words{this_executable(), subcommand};
  for (const std::string& setting : settings) {
    const std::string word = armor(setting);
    if (words.size() > kMostSeparateWords && words.back().size() + word.size() < kMostJoinedBytes) {
      words.back() += kJoint + word;
    } else {
      words.push_back(word);
    }
  }
  return words;
}

RemoteRank parse_remote_rank(std::span<const std::string> arguments) {
  RemoteRank rank;
  bool in_command = false;
  const std::string joined = fmt::format("{}", fmt::join(arguments, std::string(1, kJoint)));
  for (const std::string& armored : split(joined, kJoint)) {
    const std::string word = unarmor(armored);
    const std::size_t equals = word.find('=');
    if (in_command) {
      rank.command.push_back(word);
    } else if (word == kCommandFollows) {
      in_command = true;
    } else if (!word.empty()) {
      apply_setting(rank, word.substr(0, equals), word.substr(equals + 1));
    }
  }
  if (rank.command.empty() || rank.slots.empty()) {
    throw UsageError("this subcommand is for the launcher's own use; see `roundel run --help`");
  }
  return rank;
}

std::string enter_job(const RemoteRank& rank, const Environment& environment) {
  if (chdir(rank.directory.c_str()) != 0) {
    throw UsageError(fmt::format("cannot enter the working directory '{}': {}", rank.directory,
                                 std::generic_category().message(errno)));
  }
  return find_program(rank.command.front(), environment);
}

std::vector<Interface> job_interfaces(const RemoteRank& rank) {
  const std::vector<Interface> all = local_interfaces();
  std::vector<Interface> selected = select_interfaces(all, rank.interfaces);
  if (!selected.empty() || rank.interfaces.empty()) return selected;
  Words present;
  for (const Interface& each : all) {
    if (!each.subnet.empty()) present.push_back(fmt::format("{} ({})", each.name, each.subnet));
  }
  throw UsageError(fmt::format("no network interface matches {}; there are {}",
                               fmt::join(rank.interfaces, ","), fmt::join(present, ", ")));
}

int run_remote_rank(const RemoteRank& rank, const Environment& environment) {
  const int number = from_mpirun(environment, "OMPI_COMM_WORLD_RANK", "PMI_RANK");
  if (!rank.relay) become(prepare(rank, number, environment));
  return relay_rank(number, rank.has_result, rank.grace_period,
                    [&] { return prepare(rank, number, environment); });
}

}  // namespace roundel::launch
