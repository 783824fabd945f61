#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launch/elastic/children.h"
#include "launch/elastic/discovery.h"
#include "launch/elastic/keepers.h"
#include "launch/elastic/options.h"
#include "launch/elastic/roster.h"

namespace roundel::launch::elastic {

/// The hosts of a job that restarts: which there are, which answer, and which hold its commits.
class HostPool {
 public:
  struct Settings {
    /// Unless a discovery script lists them.
    std::vector<Host> hosts;
    /// What the first run waits for.
    int first_ranks = 1;
    Clock::duration start_timeout{};
    bool dry_run = false;
  };

  /// Handles events, those of `advance` included, until a condition holds. Returns false if the
  /// job is to end first.
  using Wait = std::function<bool(const std::function<bool()>& done)>;

  /// `options` has its defaults filled in.
  HostPool(Children& children, Keepers& keepers, const Options& options, Settings settings,
           Wait wait);

  void advance(Clock::time_point now);
  void stop_discovery() { discovery_.reset(); }

  /// Waits for the hosts of the next run, and sees to it that one has the newest commit. Nothing,
  /// if the job is to end. Throws Error if they do not come.
  std::optional<Plan> next_plan();

  /// Whether hosts that `plan` uses have gone, and whether there is room for more ranks.
  [[nodiscard]] bool has_shrunk(const Plan& plan) const { return !roster_.covers(plan); }
  [[nodiscard]] bool has_grown(const Plan& plan) const;

  /// The hosts of `plan` that have stopped answering.
  [[nodiscard]] Words lost_hosts(const Plan& plan) const;
  void ban(const std::string& host);

 private:
  [[nodiscard]] std::chrono::duration<double> timeout() const;
  void give_up_if_hopeless(const std::string& lack, Clock::duration waited) const;
  [[nodiscard]] bool is_ready(const std::string& host) const;
  [[nodiscard]] bool is_settled() const;
  [[nodiscard]] int least_ranks() const;
  std::optional<Plan> try_plan();
  [[nodiscard]] std::string shortage() const;
  bool bring_commit_to(const std::vector<Host>& hosts);
  bool copy_commits(const std::string& source, const std::string& target);
  void tell_of_bans();

  Children& children_;
  Keepers& keepers_;
  const Options& options_;
  Settings settings_;
  Wait wait_;
  Roster roster_;
  std::optional<Discovery> discovery_;
  bool is_listed_ = false;
  bool is_first_run_ = true;
  std::set<std::string> left_out_;
  /// Told only once it is clear that the job can do without them.
  std::vector<std::pair<std::string, std::optional<std::chrono::seconds>>> new_bans_;
};

}  // namespace roundel::launch::elastic
