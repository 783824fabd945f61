#include "cli/host_flags.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include <fmt/format.h>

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

int parse_count(std::string_view flag, const std::string& text, int most) {
  const int count = whole_number(text).value_or(0);
  if (count < 1 || count > most) {
    throw UsageError(
        fmt::format("{} must be a whole number from 1 to {}, not {}", flag, most, shown(text)));
  }
  return count;
}

void add_reach_flags(FlagSet& flags, std::optional<launch::HostList>& hosts,
                     launch::MpiOptions& mpi) {
  flags.add_option(
      "-H,--hosts", "LIST",
      [&hosts](const std::string& text) { hosts = launch::parse_host_list(text); },
      "Hosts and their slots, as in a:4,b:4");
  flags
      .add_option(
          "--hostfile", "FILE",
          [&hosts](const std::string& path) {
            hosts = launch::parse_hostfile(read_text_file(path, kMaxTextBytes), path);
          },
          "The same as lines of the form `a slots=4`")
      .excludes("--hosts");
  flags.add_option(
      "-p,--ssh-port", "PORT",
      [&mpi](const std::string& text) { mpi.ssh.port = parse_count("--ssh-port", text, 65535); },
      "The port of sshd on the other hosts");
  flags.add_option(
      "-i,--ssh-identity-file", "FILE",
      [&mpi](const std::string& path) { mpi.ssh.identity_file = readable_file(path); },
      "The private key for ssh");
  const auto add_interfaces = [&mpi](const std::string& list) {
    for (const std::string& choice : split(list, ',')) {
      launch::check_interface_choice(mpi.interfaces.emplace_back(trim(choice)));
    }
  };
  flags
      .add_option("--network-interfaces,--network-interface", "LIST", add_interfaces,
                  "Interfaces or subnets; each host uses those that it has")
      .repeatable();
  flags.add_option(
      "--mpi-args", kArgumentsType,
      [&mpi](const std::string& line) { mpi.arguments = split_like_shell(line); },
      "More arguments for mpirun");
}

}  // namespace roundel::cli
