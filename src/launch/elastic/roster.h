#pragma once

#include <functional>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "launch/elastic/options.h"
#include "launch/hosts.h"

namespace roundel::launch::elastic {

/// Hosts in the order of their ranks, each with as many slots as it has ranks.
using Plan = std::vector<Host>;

int count_slots(const std::vector<Host>& hosts);
/// As in "3 ranks on a:2,b:1".
std::string describe(const Plan& plan);

/// Decides which hosts an elastic job runs on.
class Roster {
 public:
  using IsReady = std::function<bool(const std::string&)>;

  Roster(int max_ranks, std::optional<Cooldown> cooldown, unsigned seed)
      : max_ranks_(max_ranks), cooldown_(cooldown), random_(seed) {}

  /// Takes the hosts that there are now, each listed once. Those that were there before stay ahead
  /// of the new ones.
  void update(const std::vector<Host>& hosts);
  [[nodiscard]] const std::vector<Host>& hosts() const { return hosts_; }

  /// Puts a host on the blacklist. Returns for how long, unless that is for good.
  std::optional<std::chrono::seconds> ban(const std::string& host, Clock::time_point now);
  [[nodiscard]] bool is_banned(const std::string& host, Clock::time_point now) const;

  /// Every slot, up to the most ranks, of the hosts that are ready and not on the blacklist.
  [[nodiscard]] Plan offer(const IsReady& is_ready, Clock::time_point now) const;
  /// That, for a run of at least `least` ranks. Hosts without which there are too few come off the
  /// blacklist, starting with the one that has been on it longest.
  std::optional<Plan> choose(int least, const IsReady& is_ready, Clock::time_point now);

  /// Whether the hosts still have all the slots that `plan` uses.
  [[nodiscard]] bool covers(const Plan& plan) const;

 private:
  struct Ban {
    std::string host;
    std::optional<Clock::time_point> until;
  };

  int max_ranks_;
  std::optional<Cooldown> cooldown_;
  std::mt19937 random_;
  std::vector<Host> hosts_;
  std::vector<Ban> bans_;  // Oldest first.
  std::map<std::string, int> failures_;
};

}  // namespace roundel::launch::elastic
