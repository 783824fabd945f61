#include "launch/network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cstdint>
#include <memory>
#include <optional>

#include <fmt/core.h>

#include "core/text.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

std::string format_address(int family, const void* address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(family, address, text.data(), text.size());
  return text.data();
}

/// In the one spelling that `local_interfaces` uses.
std::optional<std::string> as_address(const std::string& text) {
  in6_addr address{};
  for (const int family : {AF_INET, AF_INET6}) {
    if (inet_pton(family, text.c_str(), &address) == 1) return format_address(family, &address);
  }
  return std::nullopt;
}

struct Subnet {
  std::uint32_t address;
  std::uint32_t mask;
};

std::optional<Subnet> parse_subnet(const std::string& text) {
  const Words parts = split(text, '/');
  const auto bits = whole_number(parts.back());
  in_addr address{};
  if (parts.size() != 2 || !bits || *bits < 1 || *bits > 32 ||
      inet_pton(AF_INET, parts.front().c_str(), &address) != 1) {
    return std::nullopt;
  }
  return Subnet{.address = ntohl(address.s_addr), .mask = ~std::uint32_t{0} << (32 - *bits)};
}

bool covers(const std::string& subnet, const std::string& address) {
  const auto outer = parse_subnet(subnet);
  const auto inner = parse_subnet(address + "/32");
  return outer && inner && ((outer->address ^ inner->address) & outer->mask) == 0;
}

}  // namespace

std::vector<Interface> local_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};  // Some sandboxes forbid it, and one host needs none.
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_UP) == 0) continue;
    if (each->ifa_addr->sa_family == AF_INET6) {
      const in6_addr& address = reinterpret_cast<const sockaddr_in6*>(each->ifa_addr)->sin6_addr;
      interfaces.push_back({each->ifa_name, format_address(AF_INET6, &address), ""});
    } else if (each->ifa_addr->sa_family == AF_INET) {
      const in_addr address = reinterpret_cast<const sockaddr_in*>(each->ifa_addr)->sin_addr;
      const in_addr mask = reinterpret_cast<const sockaddr_in*>(each->ifa_netmask)->sin_addr;
      const in_addr network{address.s_addr & mask.s_addr};
      interfaces.push_back({
          each->ifa_name,
          format_address(AF_INET, &address),
          fmt::format("{}/{}", format_address(AF_INET, &network), std::popcount(mask.s_addr)),
      });
    }
  }
  return interfaces;
}

bool names_host(const std::string& name, const std::string& hostname,
                const std::vector<Interface>& interfaces) {
  if (const auto address = as_address(name)) {
    return *address == "::1" || address->starts_with("127.") ||
           std::ranges::find(interfaces, *address, &Interface::address) != interfaces.end();
  }
  const std::string theirs = lower_case(name);
  const std::string ours = lower_case(hostname);
  // "node" and "node.other.site" may be two machines, so only a name without a domain is short.
  return theirs == "localhost" || theirs == ours || theirs == ours.substr(0, ours.find('.'));
}

void check_interface_choice(const std::string& choice) {
  const auto is_allowed = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("_.:-").find(letter) != std::string_view::npos;
  };
  const bool is_name = choice.find_first_not_of('-') == 0 && choice.size() < IFNAMSIZ &&
                       std::ranges::all_of(choice, is_allowed);
  if (!is_name && !parse_subnet(choice)) {
    throw UsageError(fmt::format(
        "{} is neither a network interface, such as eth0, nor a subnet, such as 10.0.0.0/16",
        shown(choice)));
  }
}

std::vector<Interface> select_interfaces(const std::vector<Interface>& interfaces,
                                         const Words& choices) {
  std::vector<Interface> selected;
  for (const std::string& choice : choices) {
    for (const Interface& each : interfaces) {
      if (!each.subnet.empty() && (each.name == choice || covers(choice, each.address)) &&
          std::ranges::find(selected, each.name, &Interface::name) == selected.end()) {
        selected.push_back(each);
      }
    }
  }
  return selected;
}

}  // namespace roundel::launch
