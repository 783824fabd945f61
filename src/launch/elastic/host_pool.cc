#include "launch/elastic/host_pool.h"

#include <algorithm>
#include <map>
#include <random>
#include <utility>

#include <fmt/format.h>

#include "core/ranks.h"
#include "core/text.h"
#include "launch/network.h"
#include "roundel/errors.h"

namespace roundel::launch::elastic {
namespace {

/// For hosts that have yet to answer, if a run can start without them.
constexpr std::chrono::seconds kWaitForStragglers{10};
constexpr std::chrono::seconds kBetweenCopies{5};

/// Entries for one machine count as one, and this one goes by the name that an outcome has for it.
std::vector<Host> by_machine(const std::vector<Host>& entries) {
  const std::string own_name = own_host_name();
  const std::vector<Interface> interfaces = local_interfaces();
  std::vector<Host> hosts;
  std::map<std::string, std::size_t> places;
  for (const Host& entry : entries) {
    const std::string& name = names_host(entry.name, own_name, interfaces) ? own_name : entry.name;
    const auto [place, is_new] = places.emplace(lower_case(name), hosts.size());
    if (is_new) hosts.push_back({.name = name, .slots = 0});
    int& slots = hosts[place->second].slots;
    slots = std::min(kMaxRanksPerHost, slots + entry.slots);
  }
  return hosts;
}

bool includes(const std::vector<Host>& hosts, const std::string& name) {
  return std::ranges::count(hosts, name, &Host::name) > 0;
}

}  // namespace

HostPool::HostPool(Children& children, Keepers& keepers, const Options& options, Settings settings,
                   Wait wait)
    : children_(children),
      keepers_(keepers),
      options_(options),
      settings_(std::move(settings)),
      wait_(std::move(wait)),
      roster_(options.max_ranks.value_or(kMaxRanks), options.cooldown, std::random_device()()),
      is_listed_(options.discovery_script.empty()) {
  roster_.update(by_machine(settings_.hosts));
  if (is_listed_) return;
  discovery_.emplace(children, options.discovery_script, options.slots_per_host.value_or(1),
                     settings_.start_timeout);
}

void HostPool::advance(Clock::time_point now) {
  if (const auto listed = discovery_ ? discovery_->advance(now) : std::nullopt) {
    roster_.update(by_machine(*listed));
    is_listed_ = true;
  }
  if (settings_.dry_run) return;
  Words wanted{own_host_name()};
  for (const Host& host : roster_.hosts()) {
    // Where mpirun has its own way to the hosts, ssh may never work.
    if (options_.resizes() || keepers_.is_unknown(host.name) ||
        keepers_.was_ever_ready(host.name)) {
      wanted.push_back(host.name);
    }
  }
  keepers_.reach(wanted, now);
  keepers_.advance(now);
  if (!options_.resizes()) return;
  for (const Host& host : roster_.hosts()) {
    if (keepers_.is_unknown(host.name) || keepers_.was_ever_ready(host.name)) continue;
    if (left_out_.insert(host.name).second) {
      say(fmt::format("host {} cannot take part yet: {}", host.name, keepers_.trouble(host.name)));
    }
  }
}

std::optional<Plan> HostPool::next_plan() {
  if (!wait_([&] { return is_listed_; })) return std::nullopt;
  const Clock::time_point began = Clock::now();
  if (!wait_([&] { return is_settled() || Clock::now() > began + kWaitForStragglers; })) return {};

  for (bool has_told = false;; has_told = true) {
    auto plan = try_plan();
    if (plan && bring_commit_to(*plan)) {
      tell_of_bans();
      is_first_run_ = false;
      return plan;
    }
    const std::string lack = plan ? "no host that answers can provide the last commit" : shortage();
    give_up_if_hopeless(lack, Clock::now() - began);
    if (!has_told) {
      tell_of_bans();
      say(fmt::format("waiting up to {} s, because {}", timeout().count(), lack));
      // The hosts that have been given up may be shut down meanwhile.
      if (!plan) bring_commit_to({{.name = own_host_name()}});
    }
    const auto next = Clock::now() + (plan ? kBetweenCopies : std::chrono::milliseconds(100));
    if (!wait_([&] { return Clock::now() >= next; })) return std::nullopt;
  }
}

std::chrono::duration<double> HostPool::timeout() const {
  return options_.timeout.value_or(std::chrono::seconds(0));
}

void HostPool::give_up_if_hopeless(const std::string& lack, Clock::duration waited) const {
  // A keeper that was killed has left its folder, which the next one finds.
  if (keepers_.have_seen_commit() && !keepers_.may_hold_commit() && waited > kWaitForStragglers) {
    throw Error(
        "not restarting: every copy of the job's state was lost with its host; with "
        "--state-dir on shared storage, a job survives that");
  }
  if (!is_settled()) return;
  if (is_first_run_ && (!discovery_ || settings_.dry_run)) throw Error(lack);
  if (waited >= timeout()) {
    throw Error(fmt::format("{} after {} s; see --elastic-timeout", lack, timeout().count()));
  }
}

bool HostPool::is_ready(const std::string& host) const {
  if (settings_.dry_run || keepers_.is_ready(host, Clock::now())) return true;
  return !options_.resizes() && !keepers_.was_ever_ready(host);  // The run's own check will tell.
}

bool HostPool::is_settled() const {
  return settings_.dry_run || std::ranges::none_of(roster_.hosts(), [&](const Host& host) {
           return keepers_.is_unknown(host.name);
         });
}

int HostPool::least_ranks() const {
  const bool waits_for_all = is_first_run_ && discovery_;
  return waits_for_all ? settings_.first_ranks : options_.min_ranks.value_or(settings_.first_ranks);
}

std::optional<Plan> HostPool::try_plan() {
  return roster_.choose(
      least_ranks(), [&](const std::string& host) { return is_ready(host); }, Clock::now());
}

std::string HostPool::shortage() const {
  int slots = 0;
  Words absent;
  for (const Host& host : roster_.hosts()) {
    if (is_ready(host.name)) {
      slots += host.slots;
    } else {
      absent.push_back(host.name);
    }
  }
  std::string text =
      fmt::format("the job has {} of the {} slots that it needs", slots, least_ranks());
  if (!absent.empty()) text += fmt::format(" (no answer from {})", fmt::join(absent, ", "));
  return text;
}

bool HostPool::has_grown(const Plan& plan) const {
  // A host that is in use and slow to answer is left to the run.
  const auto counts = [&](const std::string& host) {
    return includes(plan, host) || is_ready(host);
  };
  return count_slots(roster_.offer(counts, Clock::now())) > count_slots(plan);
}

Words HostPool::lost_hosts(const Plan& plan) const {
  Words lost;
  for (const Host& host : plan) {
    if (!is_ready(host.name)) lost.push_back(host.name);
  }
  return lost;
}

void HostPool::ban(const std::string& host) {
  if (options_.resizes()) new_bans_.emplace_back(host, roster_.ban(host, Clock::now()));
}

void HostPool::tell_of_bans() {
  for (const auto& [host, length] : std::exchange(new_bans_, {})) {
    if (!roster_.is_banned(host, Clock::now())) continue;
    say(fmt::format("host {} is on the blacklist {}", host,
                    length ? fmt::format("for {} s", length->count())
                           : "for as long as the job can do without it"));
  }
}

bool HostPool::bring_commit_to(const std::vector<Host>& hosts) {
  const std::map<std::string, Answer> answers = keepers_.answers(Clock::now());
  const auto best = std::ranges::max_element(answers, {}, [&](const auto& entry) {
    return std::pair(entry.second.newest, includes(hosts, entry.first));
  });
  if (best == answers.end() || best->second.newest == state::CommitId{}) {
    return !keepers_.have_seen_commit();
  }
  return includes(hosts, best->first) || copy_commits(best->first, hosts.front().name);
}

bool HostPool::copy_commits(const std::string& source, const std::string& target) {
  const Transcript said;
  std::shared_ptr<const Child> sender;
  std::shared_ptr<const Child> receiver;
  {
    const Pipe pipe = make_pipe();
    sender = children_.spawn(keepers_.command(source, KeeperRole::kSend),
                             {children_.nothing(), pipe.write.get(), said.descriptor()});
    receiver = children_.spawn(keepers_.command(target, KeeperRole::kReceive),
                               {pipe.read.get(), said.descriptor(), said.descriptor()});
  }
  const bool goes_on = wait_([&] {
    return (sender->status && receiver->status) || !keepers_.is_ready(source, Clock::now()) ||
           !keepers_.is_ready(target, Clock::now());
  });
  sender->kill_group();
  receiver->kill_group();
  if (sender->status == 0 && receiver->status == 0) return true;
  if (goes_on) {
    const std::string reason = said.last_line();
    say(fmt::format("cannot copy the last commit from {} to {}: {}", source, target,
                    reason.empty() ? "one of them stopped answering" : reason));
  }
  return false;
}

}  // namespace roundel::launch::elastic
