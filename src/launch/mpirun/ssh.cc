#include "launch/mpirun/ssh.h"

#include <algorithm>
#include <string_view>

#include "launch/capture.h"
#include "launch/hosts.h"
#include "launch/process.h"

namespace roundel::launch {
namespace {

constexpr std::string_view kPort = "ROUNDEL_SSH_PORT";
constexpr std::string_view kIdentityFile = "ROUNDEL_SSH_IDENTITY_FILE";
constexpr std::string_view kStandInPrefix = "ipv6-";

void restore_address(std::string& host) {
  if (!host.starts_with(kStandInPrefix)) return;
  std::string address = host.substr(kStandInPrefix.size());
  std::ranges::replace(address, '-', ':');
  if (is_ipv6_address(address)) host = address;
}

}  // namespace

std::string ssh_agent() { return this_executable().replace_filename("roundel-ssh"); }

Environment::Variables ssh_agent_variables(const SshOptions& options) {
  Environment::Variables variables;
  if (options.port) variables.emplace(kPort, std::to_string(*options.port));
  if (!options.identity_file.empty()) variables.emplace(kIdentityFile, options.identity_file);
  return variables;
}

std::string name_for_mpirun(std::string host) {
  if (!is_ipv6_address(host)) return host;
  std::ranges::replace(host, ':', '-');
  return host.insert(0, kStandInPrefix);
}

Words ssh_command(Words arguments, const Environment& environment) {
  Words command{"ssh", "-x", "-o", "BatchMode=yes"};
  if (const auto port = environment.get(kPort)) command.insert(command.end(), {"-p", port->value});
  if (const auto file = environment.get(kIdentityFile)) {
    command.insert(command.end(), {"-i", file->value});
  }
  const auto host = std::ranges::find_if(arguments, [](auto& word) { return word[0] != '-'; });
  if (host != arguments.end()) {
    restore_address(*host);
    // Nobody is there to ask. Any other policy is the user's own, and stays.
    const std::string settings = capture({"ssh", "-G", *host}, environment).output;
    if (settings.find("\nstricthostkeychecking ask\n") != std::string::npos) {
      command.insert(command.end(), {"-o", "StrictHostKeyChecking=accept-new"});
    }
  }
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

}  // namespace roundel::launch
