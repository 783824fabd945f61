#include "launch/elastic/roster.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/core.h>

namespace roundel::launch::elastic {
namespace {

const Host* find_host(const std::vector<Host>& hosts, const std::string& name) {
  const auto found = std::ranges::find(hosts, name, &Host::name);
  return found == hosts.end() ? nullptr : &*found;
}

/// The hosts of `all`, with those that are also in `first` ahead and in its order.
std::vector<Host> ordered(const std::vector<Host>& all, const std::vector<Host>& first) {
  std::vector<Host> hosts;
  for (const Host& host : first) {
    if (const Host* listed = find_host(all, host.name)) hosts.push_back(*listed);
  }
  for (const Host& host : all) {
    if (find_host(first, host.name) == nullptr) hosts.push_back(host);
  }
  return hosts;
}

}  // namespace

int count_slots(const std::vector<Host>& hosts) {
  int slots = 0;
  for (const Host& host : hosts) slots += host.slots;
  return slots;
}

std::string describe(const Plan& plan) {
  const int ranks = count_slots(plan);
  std::string text = fmt::format("{} rank{} on ", ranks, ranks == 1 ? "" : "s");
  for (const Host& host : plan) {
    text += fmt::format("{}{}:{}", &host == plan.data() ? "" : ",", host.name, host.slots);
  }
  return text;
}

void Roster::update(const std::vector<Host>& hosts) { hosts_ = ordered(hosts, hosts_); }

std::optional<std::chrono::seconds> Roster::ban(const std::string& host, Clock::time_point now) {
  std::erase_if(bans_, [&](const Ban& each) { return each.host == host; });
  bans_.push_back({.host = host, .until = std::nullopt});
  if (!cooldown_) return std::nullopt;
  const double least = cooldown_->least;
  const double wanted = std::ldexp(least, ++failures_[host]) +
                        std::uniform_real_distribution<double>(0, least)(random_);
  const std::chrono::seconds length(std::lround(std::min<double>(wanted, cooldown_->most)));
  bans_.back().until = now + length;
  return length;
}

bool Roster::is_banned(const std::string& host, Clock::time_point now) const {
  return std::ranges::any_of(bans_, [&](const Ban& each) {
    return each.host == host && (!each.until || now < *each.until);
  });
}

Plan Roster::offer(const IsReady& is_ready, Clock::time_point now) const {
  Plan plan;
  int left = max_ranks_;
  for (const Host& host : hosts_) {
    if (left == 0 || is_banned(host.name, now) || !is_ready(host.name)) continue;
    plan.push_back({.name = host.name, .slots = std::min({host.slots, left, kMaxRanksPerHost})});
    left -= plan.back().slots;
  }
  return plan;
}

std::optional<Plan> Roster::choose(int least, const IsReady& is_ready, Clock::time_point now) {
  const std::vector<Ban> before = bans_;
  Plan plan = offer(is_ready, now);
  while (count_slots(plan) < least) {
    const auto pardoned = std::ranges::find_if(bans_, [&](const Ban& each) {
      return find_host(hosts_, each.host) != nullptr && is_ready(each.host);
    });
    if (pardoned == bans_.end()) {
      bans_ = before;
      return std::nullopt;
    }
    bans_.erase(pardoned);
    plan = offer(is_ready, now);
  }
  hosts_ = ordered(hosts_, plan);
  return plan;
}

bool Roster::covers(const Plan& plan) const {
  return std::ranges::all_of(plan, [&](const Host& used) {
    const Host* listed = find_host(hosts_, used.name);
    return listed != nullptr && listed->slots >= used.slots;
  });
}

}  // namespace roundel::launch::elastic
