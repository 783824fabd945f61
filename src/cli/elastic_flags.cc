#include "cli/elastic_flags.h"

#include <optional>
#include <string>

#include <fmt/core.h>

#include "cli/knobs.h"
#include "launch/hosts.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

constexpr int kMostRestarts = 1'000'000;
constexpr int kLongestCooldown = 3600;

launch::elastic::Cooldown parse_cooldown(const std::string& text) {
  const Words words = split(text, ' ');
  const int least = whole_number(words.front()).value_or(0);
  const int most = whole_number(words.back()).value_or(0);
  if (words.size() != 2 || least < 1 || least > most || most > kLongestCooldown) {
    throw UsageError(
        fmt::format("--blacklist-cooldown-range takes two whole numbers of seconds, with 1 <= LO "
                    "<= HI <= {}, not {}",
                    kLongestCooldown, shown(text)));
  }
  return {.least = least, .most = most};
}

}  // namespace

void add_elastic_flags(FlagSet& flags, launch::elastic::Options& options) {
  flags.begin_group("Elastic training");
  const auto add_number = [&](const std::string& names, std::optional<int>& number, int least,
                              int most, const std::string& help) {
    const auto take = [=, &number](const std::string& text) {
      number = whole_number(text);
      if (number >= least && number <= most) return;
      throw UsageError(fmt::format("{} must be a whole number from {} to {}, not {}",
                                   names.substr(0, names.find(',')), least, most, shown(text)));
    };
    flags.add_option(names, "N", take, help);
  };

  add_number("--max-restarts", options.max_restarts, 0, kMostRestarts,
             "Run any command again after a failure, up to N times");
  add_number("--min-np,--min-num-proc", options.min_ranks, 1, launch::elastic::kMaxRanks,
             "Go on with as few ranks as this; -np by default");
  add_number("--max-np,--max-num-proc", options.max_ranks, 1, launch::elastic::kMaxRanks,
             "Use no more ranks than this; all slots by default");
  flags
      .add_option(
          "--host-discovery-script", "SCRIPT",
          [&options](const std::string& text) { options.discovery_script = text; },
          "Prints the hosts that there are now, as a hostfile")
      .excludes("--hosts")
      .excludes("--hostfile")
      .excludes("--nproc-per-node");
  add_number("--slots-per-host,--slots", options.slots_per_host, 1, kMaxRanksPerHost,
             "For a host that the script lists without slots");
  flags.add_option(
      "--elastic-timeout", "SECONDS",
      [&options](const std::string& text) {
        options.timeout = parse_seconds(KnobValue{.text = text, .name = "--elastic-timeout"});
      },
      "The longest wait for enough hosts; 600 by default");
  add_number("--reset-limit", options.reset_limit, 0, kMostRestarts,
             "The most restarts, also for changes of hosts");
  flags.add_option(
      "--blacklist-cooldown-range", kRangeType,
      [&options](const std::string& text) { options.cooldown = parse_cooldown(text); },
      "Take a host back so many seconds after it failed");
  flags.add_option(
      "--state-dir", "DIR", [&options](const std::string& path) { options.state_folder = path; },
      "Store commits here, on storage that all hosts share");
}

}  // namespace roundel::cli
