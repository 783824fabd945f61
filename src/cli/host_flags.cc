#include "cli/host_flags.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

#include <fmt/format.h>

#include "cli/arguments.h"
#include "core/text.h"
#include "launch/network.h"
#include "os/text_input.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

std::string readable_file(const std::string& path) {
  if (access(path.c_str(), R_OK) == 0) return std::filesystem::absolute(path);
  throw UsageError(
      fmt::format("cannot read '{}': {}", path, std::generic_category().message(errno)));
}

}  // namespace

// Not left to CLI11, which reads "010" as eight.
int parse_count(std::string_view flag, const std::string& text, int most) {
  const int count = whole_number(text).value_or(0);
  if (count < 1 || count > most) {
    throw UsageError(
        fmt::format("{} must be a whole number from 1 to {}, not {}", flag, most, shown(text)));
  }
  return count;
}

void add_reach_flags(CLI::App& app, std::optional<launch::HostList>& hosts,
                     launch::MpiOptions& mpi) {
  const auto add_option = [&app](const std::string& names, const std::string& type,
                                 const std::function<void(const std::string&)>& take,
                                 const std::string& help) {
    return app.add_option_function<std::string>(names, take, help)->type_name(type);
  };
  CLI::Option* inline_hosts = add_option(
      "-H,--hosts", "LIST",
      [&hosts](const std::string& text) { hosts = launch::parse_host_list(text); },
      "Hosts and their slots, as in a:4,b:4");
  add_option(
      "--hostfile", "FILE",
      [&hosts](const std::string& path) {
        hosts = launch::parse_hostfile(read_text_file(path, kMaxTextBytes), path);
      },
      "The same as lines of the form `a slots=4`")
      ->excludes(inline_hosts);
  add_option(
      "-p,--ssh-port", "PORT",
      [&mpi](const std::string& text) { mpi.ssh.port = parse_count("--ssh-port", text, 65535); },
      "The port of sshd on the other hosts");
  add_option(
      "-i,--ssh-identity-file", "FILE",
      [&mpi](const std::string& path) { mpi.ssh.identity_file = readable_file(path); },
      "The private key for ssh");
  const auto add_interfaces = [&mpi](const std::string& list) {
    for (const std::string& choice : split(list, ',')) {
      launch::check_interface_choice(mpi.interfaces.emplace_back(trim(choice)));
    }
  };
  add_option("--network-interfaces,--network-interface", "LIST", add_interfaces,
             "Interfaces or subnets; each host uses those that it has")
      ->trigger_on_parse();
  add_option(
      "--mpi-args", kArgumentsType,
      [&mpi](const std::string& line) { mpi.arguments = split_like_shell(line); },
      "More arguments for mpirun");
}

}  // namespace roundel::cli
