#include "launch/hosts.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include <fmt/core.h>

#include "core/text.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

constexpr std::size_t kMaxNameBytes = 253;
constexpr std::string_view kLineForms = "write `host`, `host slots=N` or `host:N`";

/// Digits and dots that are no address in the usual form: a count on the wrong line, or a typo.
bool is_stray_number(const std::string& name) {
  in_addr address{};
  return name.find_first_not_of("0123456789.") == std::string::npos &&
         inet_pton(AF_INET, name.c_str(), &address) != 1;
}

void check_name(const std::string& name) {
  if (is_ipv6_address(name)) return;
  const auto is_allowed = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' ||
           letter == '.' || letter == '-';
  };
  if (name.find('@') != std::string::npos) {
    throw UsageError(fmt::format("{} is not a host name; set User in ~/.ssh/config", shown(name)));
  }
  if (name.find_first_not_of("-.") != 0 || name.size() > kMaxNameBytes ||
      !std::ranges::all_of(name, is_allowed) || is_stray_number(name)) {
    throw UsageError(fmt::format(
        "{} is not a host name; write an IP address, or up to {} letters, digits, dots and "
        "hyphens that start with a letter or digit",
        shown(name), kMaxNameBytes));
  }
}

int parse_slots(std::string_view text) {
  const auto slots = whole_number(text);
  if (!slots || *slots < 1 || *slots > kMaxSlots) {
    throw UsageError(
        fmt::format("slots must be a whole number from 1 to {}, not {}", kMaxSlots, shown(text)));
  }
  return *slots;
}

struct Entry {
  std::string name;
  std::optional<int> slots;
};

/// "host", "host:2", "::1", "[::1]" or "[::1]:2".
Entry parse_entry(const std::string& word) {
  if (is_ipv6_address(word)) return {.name = word, .slots = {}};
  const std::size_t colon = word.ends_with(']') ? std::string::npos : word.rfind(':');
  Entry entry{.name = word.substr(0, colon), .slots = {}};
  if (entry.name.starts_with('[') && entry.name.ends_with(']')) {
    const std::string inside = entry.name.substr(1, entry.name.size() - 2);
    if (is_ipv6_address(inside)) entry.name = inside;
  }
  check_name(entry.name);
  if (colon != std::string::npos) entry.slots = parse_slots(word.substr(colon + 1));
  return entry;
}

std::string_view unquoted(std::string_view text) {
  const bool is_quoted = text.size() > 1 && (text.front() == '"' || text.front() == '\'') &&
                         text.find(text.front(), 1) == text.size() - 1;
  return is_quoted ? trim(text.substr(1, text.size() - 2)) : text;
}

/// Blanks separate words, except beside "=".
Words words_of(std::string_view line) {
  std::string spaced(line);
  std::ranges::replace(spaced, '\t', ' ');
  Words words;
  for (const std::string& word : split(spaced, ' ')) {
    if (word.empty()) continue;
    if (!words.empty() && (words.back().ends_with('=') || word.starts_with('='))) {
      words.back() += word;
    } else {
      words.emplace_back(unquoted(word));
    }
  }
  return words;
}

std::optional<Host> parse_line(std::string_view line, int default_slots) {
  line = unquoted(trim(line));
  const Words words = words_of(unquoted(trim(line.substr(0, line.find('#')))));
  if (words.empty()) return std::nullopt;
  Entry entry = parse_entry(words.front());
  std::optional<int> most;
  for (const std::string& word : std::span(words).subspan(1)) {
    const std::size_t equals = word.find('=');
    const std::string key = lower_case(word.substr(0, equals));
    if (equals == std::string::npos ||
        (key != "slots" && key != "max_slots" && key != "max-slots")) {
      throw UsageError(fmt::format("unexpected {}; {}", shown(word), kLineForms));
    }
    std::optional<int>& count = key == "slots" ? entry.slots : most;
    if (count) throw UsageError(fmt::format("{} is given twice; remove one", key));
    count = parse_slots(unquoted(std::string_view(word).substr(equals + 1)));
  }
  const int slots = entry.slots.value_or(most.value_or(default_slots));
  if (most && slots > *most) {
    throw UsageError(fmt::format("slots={} is above max_slots={}; change one", slots, *most));
  }
  return Host{.name = entry.name, .slots = slots};
}

[[noreturn]] void refuse_too_few(const HostList& list, int slots, int ranks) {
  const bool has_bare_address = std::ranges::any_of(
      list.hosts, [](const Host& host) { return host.slots == 1 && is_ipv6_address(host.name); });
  throw UsageError(fmt::format(
      "{} has {} slot{}, too few for {} ranks; lower -np, add hosts, or give a host more, as in {}",
      list.source, slots, slots == 1 ? "" : "s", ranks,
      has_bare_address ? "`[IPv6 address]:N`" : "`host:N`"));
}

}  // namespace

HostList parse_host_list(std::string_view text) {
  HostList list{.hosts = {}, .source = "-H"};
  for (const std::string& word : split(text, ',')) {
    if (trim(word).empty()) continue;  // Shell loops leave a comma at one end.
    try {
      const Entry entry = parse_entry(std::string(trim(word)));
      list.hosts.push_back({.name = entry.name, .slots = entry.slots.value_or(1)});
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("-H takes name:slots,name:slots, but {}", error.what()));
    }
  }
  if (list.hosts.empty()) throw UsageError("-H names no host; write name:slots,name:slots");
  return list;
}

HostList parse_hostfile(std::string_view text, const std::string& file_name, int default_slots) {
  HostList list{.hosts = {}, .source = file_name};
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    ++number;
    try {
      if (const auto host = parse_line(line, default_slots)) list.hosts.push_back(*host);
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}, line {}: {}", file_name, number, error.what()));
    }
  }
  if (list.hosts.empty()) {
    throw UsageError(fmt::format("{} names no host; on each line, {}", file_name, kLineForms));
  }
  return list;
}

HostList take_hosts(const HostList& list, int count, int slots) {
  HostList taken{.hosts = {}, .source = list.source};
  std::set<std::string> seen;
  std::int64_t total = 0;
  for (const Host& host : list.hosts) {
    total += host.slots;
    if (seen.insert(lower_case(host.name)).second) taken.hosts.push_back({host.name, slots});
  }
  const bool gives_slots = total > std::ssize(taken.hosts);
  if (gives_slots && total == std::int64_t{count} * slots) return list;
  if (std::ssize(taken.hosts) < count) {
    throw UsageError(fmt::format("{} has {} of the {} hosts that --nnodes asks for; add some",
                                 list.source, taken.hosts.size(), count));
  }
  if (gives_slots) {
    fmt::print(stderr,
               "roundel: ignoring the {} slots of {}: --nproc-per-node gives {} to a host\n", total,
               list.source, slots);
  }
  taken.hosts.resize(count);
  return taken;
}

std::vector<Host> assign_ranks(const HostList& list, int ranks,
                               const std::function<bool(const std::string&)>& is_local,
                               const std::string& local_name) {
  std::vector<Host> hosts;
  std::map<std::string, std::size_t> places;
  for (const Host& entry : list.hosts) {
    const std::string& name = is_local(entry.name) ? local_name : entry.name;
    const auto [place, is_new] = places.emplace(lower_case(name), hosts.size());
    if (is_new) hosts.push_back({.name = name, .slots = 0});
    int& slots = hosts[place->second].slots;
    slots = std::min(ranks, slots + entry.slots);
  }
  int left = ranks;
  for (Host& host : hosts) {
    host.slots = std::min(host.slots, left);
    left -= host.slots;
    if (host.slots > kMaxRanksPerHost) {
      throw UsageError(fmt::format("{} puts {} ranks on {}, above the limit of {} for one host",
                                   list.source, host.slots, host.name, kMaxRanksPerHost));
    }
  }
  if (left > 0) refuse_too_few(list, ranks - left, ranks);
  std::erase_if(hosts, [](const Host& host) { return host.slots == 0; });
  return hosts;
}

Placement place_rank(std::span<const int> slots, int rank) {
  Placement placement{.rank = rank, .size = 0, .cross_size = 0};
  std::size_t own = 0;
  for (std::size_t host = 0; host < slots.size(); placement.size += slots[host++]) {
    if (rank < placement.size) continue;
    own = host;
    placement.local_rank = rank - placement.size;
    placement.local_size = slots[host];
  }
  for (std::size_t host = 0; host < slots.size(); ++host) {
    if (slots[host] <= placement.local_rank) continue;
    ++placement.cross_size;
    if (host < own) ++placement.cross_rank;
  }
  return placement;
}

bool is_ipv6_address(const std::string& text) {
  in6_addr address{};
  return text.find('\0') == std::string::npos && inet_pton(AF_INET6, text.c_str(), &address) == 1;
}

}  // namespace roundel::launch
