#pragma once

#include <string>
#include <vector>

#include "os/words.h"

namespace roundel::launch {

/// One address of an interface that is up.
struct Interface {
  std::string name;
  std::string address;
  /// As in "10.0.0.0/24". Empty for an IPv6 address.
  std::string subnet;
};

std::vector<Interface> local_interfaces();

/// Whether `name` stands for the host that has this name and these interfaces. It asks no name
/// server, since one that is down would stall even a job on one host.
bool names_host(const std::string& name, const std::string& hostname,
                const std::vector<Interface>& interfaces);

/// Throws UsageError unless `choice` could be an interface's name or is an IPv4 subnet.
void check_interface_choice(const std::string& choice);

/// The IPv4 interfaces that one of `choices` names or whose address it covers, in that order.
std::vector<Interface> select_interfaces(const std::vector<Interface>& interfaces,
                                         const Words& choices);

}  // namespace roundel::launch
