#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/config.h"

namespace roundel::launch {

inline constexpr int kMaxSlots = 1 << 16;

struct Host {
  /// A host name or an IP address. It starts with no hyphen, and holds nothing that a shell reads.
  std::string name;
  int slots = 1;

  bool operator==(const Host&) const = default;
};

struct HostList {
  std::vector<Host> hosts;
  /// Where they were given, for messages: "-H", or a file's name.
  std::string source;
};

// These throw UsageError with the place, the text and the remedy.

/// "a:2,b,[::1]:4"
HostList parse_host_list(std::string_view text);
/// One host a line, as Open MPI or MPICH would take it. Lines end with \n.
HostList parse_hostfile(std::string_view text, const std::string& file_name, int default_slots = 1);

/// The first `count` machines of the list, each with `slots`; or the list as it is, if it gives
/// slots that come to the same total. A line on stderr tells if other slots are overruled.
HostList take_hosts(const HostList& list, int count, int slots);

/// Fills the hosts in order, and returns those that get ranks, each with that many slots. Entries
/// for one machine count as one, in the place of the first. Those that `is_local` take the name
/// `local_name`.
std::vector<Host> assign_ranks(const HostList& list, int ranks,
                               const std::function<bool(const std::string&)>& is_local,
                               const std::string& local_name);

/// Where `rank` stands if hosts that have `slots` are filled in order.
Placement place_rank(std::span<const int> slots, int rank);

bool is_ipv6_address(const std::string& text);

}  // namespace roundel::launch
