#pragma once

// Left to itself UCX takes any interface, such as docker0, whose address every host has.

#include <optional>
#include <span>
#include <string>

#include "core/environment.h"

namespace roundel::ucx {

struct Route {
  std::string interface;
  /// This host's, on that interface.
  std::string address;
};

/// How this host would reach the first of `hosts` that it does not reach over loopback. They are
/// names or addresses. Nothing is sent to them.
std::optional<Route> route_to(std::span<const std::string> hosts);

/// Those in GLOO_SOCKET_IFNAME, or else that of the route to `hosts`, or else none. Throws
/// UsageError if the variable names one that this host lacks.
std::string choose_interfaces(const Environment& environment, std::span<const std::string> hosts);

}  // namespace roundel::ucx
