#include "transport/ucx/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <memory>
#include <sstream>

#include <fmt/core.h>

#include "core/file_descriptor.h"
#include "core/log.h"
#include "roundel/errors.h"

namespace roundel::ucx {
namespace {

/// Empty unless it is one of IP.
std::string numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address != nullptr) {
    const socklen_t bytes =
        address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    getnameinfo(address, bytes, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  }
  return text.data();
}

/// Connecting a datagram socket only looks the route up.
std::string source_for(const addrinfo& target) {
  const FileDescriptor trial(socket(target.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* const source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t bytes = sizeof storage;
  const bool found = trial.is_open() &&
                     connect(trial.get(), target.ai_addr, target.ai_addrlen) == 0 &&
                     getsockname(trial.get(), source, &bytes) == 0;
  return found ? numeric(source) : "";
}

std::optional<Route> route_from(const std::string& source) {
  ifaddrs* first = nullptr;
  if (source.empty() || getifaddrs(&first) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if ((each->ifa_flags & IFF_LOOPBACK) != 0 || numeric(each->ifa_addr) != source) continue;
    const std::string label = each->ifa_name;  // Such as eth0:1.
    return Route{label.substr(0, label.find(':')), source};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Route> route_to(std::span<const std::string> hosts) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_DGRAM;
  for (const std::string& host : hosts) {
    addrinfo* first = nullptr;
    if (host.empty() || getaddrinfo(host.c_str(), "9", &hints, &first) != 0) continue;
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
    for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
      if (std::optional<Route> route = route_from(source_for(*each))) return route;
    }
  }
  return std::nullopt;
}

std::string choose_interfaces(const Environment& environment, std::span<const std::string> hosts) {
  const auto named = environment.get("GLOO_SOCKET_IFNAME");
  if (!named) return route_to(hosts).value_or(Route{}).interface;
  std::istringstream names(named->value);
  for (std::string name; std::getline(names, name, ',');) {
    if (if_nametoindex(name.c_str()) != 0) continue;
    throw UsageError(
        fmt::format("{} names {}, but there is no such interface", named->variable, quote(name)));
  }
  return named->value;
}

}  // namespace roundel::ucx
