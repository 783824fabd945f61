#include "launch/mpirun/mpirun.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "core/ranks.h"
#include "core/text.h"
#include "launch/capture.h"
#include "launch/mpirun/ssh.h"
#include "launch/process.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

namespace fs = std::filesystem;

/// Where pip has put the [mpi] extra's programs, even if that environment is not activated.
std::string python_folders(const Environment& environment) {
  std::string folders;
  if (const auto python = environment.get("ROUNDEL_PYTHON")) {
    folders = ":" + fs::path(python->value).parent_path().string();
  }
  // PREFIX/lib/python3.N/site-packages/roundel/bin/roundel
  const fs::path packages = this_executable().parent_path().parent_path().parent_path();
  if (packages.filename().string().ends_with("-packages")) {
    folders += ":" + (packages / "../../../bin").lexically_normal().string();
  }
  return folders;
}

std::optional<fs::path> locate_mpirun(const Environment& environment) {
  if (const auto chosen = environment.get("ROUNDEL_MPIRUN")) {
    try {
      return find_program(chosen->value, environment);
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("ROUNDEL_MPIRUN: {}", error.what()));
    }
  }
  const auto path = environment.get("PATH");
  for (const std::string& folder :
       split((path ? path->value : "/usr/bin") + python_folders(environment), ':')) {
    if (is_program(fs::path(folder) / "mpirun")) return fs::path(folder) / "mpirun";
  }
  return std::nullopt;
}

/// The first word that starts with a digit and has a dot.
std::string version_in(std::string_view text) {
  for (const std::string& word : split(one_line(text), ' ')) {
    if (word.find_first_of("0123456789") == 0 && word.find('.') != std::string::npos) return word;
  }
  return "of unknown version";
}

bool mentions(const Words& words, std::string_view text) {
  return std::ranges::any_of(
      words, [&](const std::string& word) { return word.find(text) != std::string::npos; });
}

std::string joined(const Words& words) { return fmt::format("{}", fmt::join(words, ",")); }

/// Collects our arguments, leaving out those on which the user has spoken: mpirun refuses repeats.
class Builder {
 public:
  Builder(const MpirunRequest& request, const Environment& environment)
      : users_(request.binding_arguments), environment_(environment) {
    users_.insert(users_.end(), request.mpi_arguments.begin(), request.mpi_arguments.end());
  }

  void add(const Words& words) {
    command_.arguments.insert(command_.arguments.end(), words.begin(), words.end());
  }

  void add_default(const Words& option) {
    if (!mentions(users_, option[0].substr(option[0].starts_with("--") ? 1 : 0))) add(option);
  }

  [[nodiscard]] bool has_parameter(const std::string& name) const {
    return mentions(users_, name) || environment_.get("OMPI_MCA_" + name) ||
           environment_.get("PRTE_MCA_" + name);
  }

  void add_parameter(const std::string& flag, const std::string& name, const std::string& value) {
    if (!has_parameter(name)) add({flag, name, value});
  }

  void add_variable(const std::string& name, const std::string& value) {
    if (!environment_.get(name)) command_.variables[name] = value;
  }

  MpirunCommand finish(const Words& command) {
    add(users_);
    add(command);
    return command_;
  }

 private:
  Words users_;
  const Environment& environment_;
  MpirunCommand command_;
};

std::string hosts_with_slots(const std::vector<Host>& hosts) {
  Words entries;
  for (const Host& host : hosts) {
    entries.push_back(fmt::format("{}:{}", name_for_mpirun(host.name), host.slots));
  }
  return joined(entries);
}

std::string host_of_each_rank(const std::vector<Host>& hosts) {
  Words names;
  for (const Host& host : hosts) names.insert(names.end(), host.slots, name_for_mpirun(host.name));
  return joined(names);
}

void add_for_open_mpi(Builder& builder, const MpirunRequest& request, bool is_version_5) {
  // Version 4 fills its own host first, wherever that stands, unless told each rank's host.
  const auto is_local = [](const Host& host) { return host.name == own_host_name(); };
  const bool by_sequence = !is_version_5 && !builder.has_parameter("-map-by") &&
                           std::ranges::any_of(std::span(request.hosts).subspan(1), is_local);
  builder.add(
      {"-H", by_sequence ? host_of_each_rank(request.hosts) : hosts_with_slots(request.hosts)});
  builder.add_default({"--allow-run-as-root"});
  if (request.binding_arguments.empty()) builder.add_default({"--bind-to", "none"});
  const std::string mapping = by_sequence ? "seq" : "slot";
  // A scheduler's count of tasks would otherwise overrule the slots.
  builder.add_default(
      {"--map-by", request.ssh_agent.empty() ? mapping + ":OVERSUBSCRIBE" : mapping});
  const auto for_daemons = [&](const char* in_4, const char* in_5, const std::string& value) {
    builder.add_parameter(is_version_5 ? "--prtemca" : "--mca", is_version_5 ? in_5 : in_4, value);
  };
  for_daemons("ess_base_forward_signals", "ess_base_forward_signals",
              "SIGUSR1,SIGUSR2,SIGCONT,SIGALRM,SIGVTALRM,SIGPROF");
  if (mentions({hosts_with_slots(request.hosts)}, ".")) {
    for_daemons("orte_keep_fqdn_hostnames", "prte_keep_fqdn_hostnames", "1");
  }
  if (!request.ssh_agent.empty()) {
    for_daemons("plm_rsh_agent", "plm_ssh_agent", request.ssh_agent);
    // Only this host has been checked to reach the others, and has the key.
    for_daemons("plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn", "1");
    builder.add_variable(is_version_5 ? "PRTE_MCA_plm" : "OMPI_MCA_plm",
                         is_version_5 ? "ssh" : "rsh");
  }
  // Version 5 crashes on such a list, and its daemons try every address.
  if (!is_version_5 && !request.interfaces.empty() &&
      !builder.has_parameter("oob_tcp_if_exclude")) {
    builder.add_parameter("--mca", "oob_tcp_if_include", joined(request.interfaces));
  }
  if (!request.unusable_subnets.empty() && !builder.has_parameter("btl_tcp_if_include")) {
    builder.add_parameter("--mca", "btl_tcp_if_exclude",
                          "127.0.0.1/8," + joined(request.unusable_subnets));
  }
  // Open MPI refuses -x beside this list, in which the user has chosen the variables.
  if (builder.has_parameter("mca_base_env_list")) return;
  for (const std::string& name : request.forwarded) builder.add({"-x", name});
}

void add_for_hydra(Builder& builder, const MpirunRequest& request, bool is_intel) {
  if (is_intel) {  // It reads no counts in this list, but does fill it in order.
    builder.add({"-hosts", host_of_each_rank(request.hosts), "-ppn", "1"});
    builder.add_variable("I_MPI_JOB_SIGNAL_PROPAGATION", "1");
    builder.add_variable("I_MPI_JOB_RESPECT_PROCESS_PLACEMENT", "0");
    builder.add_variable("I_MPI_HYDRA_BRANCH_COUNT", "0");
    if (request.binding_arguments.empty()) builder.add_variable("I_MPI_PIN", "0");
  } else {
    builder.add({"-hosts", hosts_with_slots(request.hosts)});
  }
  if (!request.ssh_agent.empty()) {
    const std::string flag = is_intel ? "-bootstrap" : "-launcher";
    builder.add({flag, "ssh", flag + "-exec", request.ssh_agent});
  }
  // Hydra would have the others call back by this host's name, which they may not know.
  if (const auto& own = request.own_interface; own && !builder.has_parameter("-iface")) {
    builder.add_default(is_intel ? Words{"-iface", own->name} : Words{"-localhost", own->address});
  }
  if (!builder.has_parameter("-genvall") && !builder.has_parameter("-genvnone")) {
    builder.add_default({"-genvlist", joined(request.forwarded) + (is_intel ? ",I_MPI_PIN" : "")});
    builder.add_variable(kLastVariable, "1");
  }
}

}  // namespace

std::optional<Mpirun> find_mpirun(const Environment& environment) {
  const auto found = locate_mpirun(environment);
  if (!found) return std::nullopt;
  // By its full path, which tells Open MPI where its daemon is on the other hosts.
  fs::path path = fs::absolute(*found).lexically_normal();
  // Intel's mpirun is a script, which passes on no signals.
  const fs::path hydra = path.parent_path() / "mpiexec.hydra";
  if (is_program(path.parent_path() / "impi_info") && is_program(hydra)) path = hydra;
  const Captured version = capture({path, "--version"}, environment);
  if (const auto flavour = recognize_mpirun(version.output + version.error)) {
    return Mpirun{
        .path = path, .flavour = *flavour, .version = version_in(version.output + version.error)};
  }
  if (version.status != 0) {
    throw UsageError(fmt::format("`{} --version` fails: {}", path.string(), trim(version.error)));
  }
  throw UsageError(fmt::format(
      "{} is not from Open MPI, MPICH or Intel MPI: its --version says {}; name another in "
      "ROUNDEL_MPIRUN, or start the job with that one directly",
      path.string(), shown(trim(version.output + version.error))));
}

std::optional<MpiFlavour> recognize_mpirun(std::string_view version) {
  for (const std::string_view name : {"(Open MPI) ", "(OpenRTE) "}) {
    const std::size_t start = version.find(name);
    if (start == std::string_view::npos) continue;
    const std::string_view number = version.substr(start + name.size());
    const int major = whole_number(number.substr(0, number.find('.'))).value_or(0);
    return major >= 5 ? MpiFlavour::kOpenMpi5 : MpiFlavour::kOpenMpi4;
  }
  if (version.find("Intel(R) MPI") != std::string_view::npos) return MpiFlavour::kIntelMpi;
  if (version.find("HYDRA") != std::string_view::npos) return MpiFlavour::kMpich;
  return std::nullopt;
}

bool chooses_own_ssh(const Words& mpi_arguments, const Environment& environment) {
  Words words = mpi_arguments;
  for (const auto& [name, value] : environment.variables()) {
    if (!value.empty()) words.push_back(name);
  }
  constexpr std::array kSigns{
      "_rsh_agent", "_ssh_agent", "plm_rsh_args",   "plm_ssh_args",
      "-launcher",  "-bootstrap", "HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP",
  };
  return std::ranges::any_of(kSigns, [&](const char* sign) { return mentions(words, sign); });
}

MpirunCommand mpirun_command(const Mpirun& mpirun, const MpirunRequest& request,
                             const Environment& environment) {
  int ranks = 0;
  for (const Host& host : request.hosts) ranks += host.slots;
  Builder builder(request, environment);
  builder.add({mpirun.path});
  if (is_open_mpi(mpirun.flavour)) {
    builder.add({"-np", std::to_string(ranks)});
    add_for_open_mpi(builder, request, mpirun.flavour == MpiFlavour::kOpenMpi5);
    return builder.finish(request.command);
  }
  add_for_hydra(builder, request, mpirun.flavour == MpiFlavour::kIntelMpi);
  Words command{"-np", std::to_string(ranks)};  // Options for all programs must come before it.
  command.insert(command.end(), request.command.begin(), request.command.end());
  return builder.finish(command);
}

}  // namespace roundel::launch
