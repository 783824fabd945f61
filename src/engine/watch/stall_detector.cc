#include "engine/watch/stall_detector.h"

#include <algorithm>
#include <unordered_map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "engine/set_ids.h"

namespace roundel::watch {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostListed = 8;
constexpr std::string_view kAdviceOnGroups =
    "Give a group's ranks the same operations in the same order, and each send its receive";
constexpr std::string_view kAdvice =
    "If ranks run different numbers of steps, call join() after the last; otherwise give them the "
    "same operations and names";

double seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

const Backlog* find_backlog(const Status& status, Backlog::Scope scope) {
  const auto found = std::ranges::find(status.backlogs, scope, &Backlog::scope);
  return found == status.backlogs.end() ? nullptr : &*found;
}

bool holds(const Backlog* backlog, std::uint64_t key) {
  return backlog != nullptr && std::ranges::binary_search(backlog->keys, key);
}

/// Among some ranks, the members of one set that have seen the same matches and have not joined.
struct Tally {
  std::size_t members = 0;
  std::unordered_map<std::uint64_t, std::size_t> holders;
};

}  // namespace

std::string list_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (runs.size() == kMostListed) {
      return fmt::format("{} and {} more", fmt::join(runs, ", "), ranks.size() - first);
    }
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last < first + 2) last = first;
    runs.push_back(last == first ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return fmt::format("{}", fmt::join(runs, ", "));
}

void StallDetector::hear(int rank, Status status, Clock::time_point now) {
  if (status.backlogs.empty()) {
    heard_.erase(rank);
  } else {
    heard_[rank] = {std::move(status), now};
  }
}

StallDetector::Findings StallDetector::review(Clock::time_point now) {
  constexpr auto kLifetime = 5s;
  std::erase_if(heard_, [&](const auto& each) { return now - each.second.at > kLifetime; });
  Findings findings;
  if (config_.stall_warning > 0ms) review_deadlock(now, findings);
  if (!findings.verdict) review_delays(findings);
  return findings;
}

bool StallDetector::may_meet_peer(int rank, const Backlog& own,
                                  const std::vector<int>& knot) const {
  if (own.keys.empty()) return false;
  if (!std::ranges::binary_search(knot, own.peer)) return true;
  if (own.peer == rank) return false;
  const Backlog* const theirs = find_backlog(heard_.at(own.peer).status, {0, rank});
  return own.matches != (theirs != nullptr ? theirs->matches : 0) ||
         std::ranges::any_of(own.keys, [&](std::uint64_t key) { return holds(theirs, key); });
}

// The statuses need not be simultaneous. The first of these ranks to get on after its status would
// need a submission that another had not made by the time of its own, and so had to get on to make.
std::vector<int> StallDetector::find_knot(Activity least) const {
  std::vector<int> knot;
  for (const auto& [rank, heard] : heard_) {
    if (heard.status.activity >= least) knot.push_back(rank);
  }
  for (std::size_t freed = 1; freed > 0;) {
    std::map<std::pair<int, std::uint64_t>, Tally> tallies;
    for (const int rank : knot) {
      for (const Backlog& backlog : heard_.at(rank).status.backlogs) {
        if (backlog.joined || backlog.peer != Backlog::kNoPeer) continue;
        Tally& tally = tallies[{backlog.set, backlog.matches}];
        ++tally.members;
        for (const std::uint64_t key : backlog.keys) ++tally.holders[key];
      }
    }
    const std::vector<int> before = knot;
    const auto may_advance = [&](int rank, const Backlog& backlog) {
      if (backlog.peer != Backlog::kNoPeer) return may_meet_peer(rank, backlog, before);
      Tally& tally = tallies[{backlog.set, backlog.matches}];
      return std::ranges::any_of(
          backlog.keys, [&](std::uint64_t key) { return tally.holders[key] == tally.members; });
    };
    freed = std::erase_if(knot, [&](int rank) {
      return std::ranges::any_of(heard_.at(rank).status.backlogs,
                                 [&](const Backlog& each) { return may_advance(rank, each); });
    });
  }
  return knot;
}

std::vector<std::string> StallDetector::describe_waits(const std::vector<int>& knot) const {
  std::vector<std::pair<std::string, std::vector<int>>> waits;
  for (const int rank : knot) {
    const Status& status = heard_.at(rank).status;
    const Backlog& backlog = *std::ranges::max_element(status.backlogs, {}, &Backlog::waited);
    std::string wait = backlog.oldest;
    if (backlog.keys.size() > 1) wait += fmt::format(" (with {} more)", backlog.keys.size() - 1);
    if (backlog.set > 0) wait += fmt::format(" in process set {}", backlog.set);
    if (!backlog.ranks.empty()) {
      wait += fmt::format(" in group {} of the ranks {}",
                          number_of_group(backlog.set, config_.placement.size),
                          list_ranks(backlog.ranks));
    }
    if (!status.place.empty()) wait += fmt::format(" at {}", status.place);
    const auto same = std::ranges::find(waits, wait, [](const auto& each) { return each.first; });
    (same == waits.end() ? waits.emplace_back(wait, std::vector<int>()) : *same)
        .second.push_back(rank);
  }
  // The odd ones out are the news.
  std::ranges::sort(waits, {},
                    [](const auto& each) { return std::pair(each.second.size(), each.second[0]); });
  std::vector<std::string> lines;
  for (const auto& [wait, ranks] : waits) {
    if (lines.size() == kMostListed) {
      lines.push_back(fmt::format("others wait in {} more places", waits.size() - kMostListed));
      break;
    }
    lines.push_back(ranks.size() == 1
                        ? fmt::format("rank {} waits for {}", ranks[0], wait)
                        : fmt::format("ranks {} wait for {}", list_ranks(ranks), wait));
  }
  return lines;
}

void StallDetector::review_deadlock(Clock::time_point now, Findings& findings) {
  const std::vector<int> knot = find_knot(Activity::kIdle);
  std::vector<std::uint64_t> identity(knot.begin(), knot.end());
  for (const int rank : knot) {
    for (const Backlog& backlog : heard_.at(rank).status.backlogs) {
      identity.insert(identity.end(), {backlog.matches, backlog.oldest_key});
    }
  }
  if (knot.empty()) knot_since_ = now;
  if (!knot.empty() && identity != knot_) {
    knot_ = std::move(identity);
    knot_since_ = now;
    knot_reported_ = false;
  }
  // By then every rank that belongs in the report has been heard. One that is late but has yet to
  // find out whether it is stuck gets longer.
  const bool undecided = std::ranges::any_of(
      heard_, [](const auto& each) { return each.second.status.activity == Activity::kRunning; });
  if (now - knot_since_ < (undecided ? period_ * 4 : period_ * 3 / 2)) return;

  const std::vector<std::string> waits = describe_waits(knot);
  const bool is_about_groups = std::ranges::any_of(knot, [this](int rank) {
    return std::ranges::any_of(heard_.at(rank).status.backlogs, [](const Backlog& each) {
      return !each.keys.empty() && (each.set < 0 || each.peer != Backlog::kNoPeer);
    });
  });
  const std::string_view advice = is_about_groups ? kAdviceOnGroups : kAdvice;
  if (const std::vector<int> certain = find_knot(Activity::kStuck); !certain.empty()) {
    findings.verdict = {
        .culprit = certain.front(),
        .reason = fmt::format("the ranks are deadlocked: {}. {}", fmt::join(waits, "; "), advice)};
  } else if (!std::exchange(knot_reported_, true)) {
    const int hopeful = *std::ranges::find(
        knot, Activity::kIdle, [this](int rank) { return heard_.at(rank).status.activity; });
    findings.warnings.push_back(fmt::format(
        "the ranks seem to be deadlocked:\n  {}\n{}. The job goes on, because {} on rank {} could "
        "still submit what is missing; ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS sets a limit",
        fmt::join(waits, "\n  "), advice, heard_.at(hopeful).status.hope, hopeful));
  }
}

std::vector<int> StallDetector::missing_from(const Backlog& late) const {
  if (late.under_way) return {};
  if (late.peer != Backlog::kNoPeer) return {late.peer};
  std::vector<int> ranks = late.ranks.empty() ? members_(late.set) : late.ranks;
  std::erase_if(ranks, [&](int rank) {
    const auto found = heard_.find(rank);
    const Backlog* theirs =
        found == heard_.end() ? nullptr : find_backlog(found->second.status, late.scope());
    return holds(theirs, late.oldest_key) || (theirs != nullptr && theirs->joined);
  });
  return ranks;
}

std::string StallDetector::name_missing(const Backlog& late, const std::vector<int>& ranks) const {
  if (ranks.empty()) {
    return fmt::format("Every rank has submitted it, but the {} has not finished it",
                       late.on_gpu ? "GPU" : "transport");
  }
  std::string text = fmt::format("Missing ranks: {}", list_ranks(ranks));
  if (config_.host_names.size() < 2) return text;
  std::set<std::string_view> hosts;
  for (const int rank : ranks) {
    if (hosts.size() < kMostListed) hosts.insert(config_.host_names[config_.hosts[rank]]);
  }
  return fmt::format("{} (on {})", text, fmt::join(hosts, ", "));
}

std::map<Backlog::Scope, const Backlog*> StallDetector::find_latest() {
  std::map<Backlog::Scope, const Backlog*> latest;
  std::map<Backlog::Scope, std::uint64_t> still_warned;
  for (const auto& [rank, heard] : heard_) {
    for (const Backlog& backlog : heard.status.backlogs) {
      const auto warned = warned_.find(backlog.scope());
      if (warned != warned_.end() && holds(&backlog, warned->second)) still_warned.insert(*warned);
      // A join is meant to wait.
      if (backlog.oldest.empty() || backlog.oldest_is_join) continue;
      const Backlog*& slot = latest[backlog.scope()];
      if (slot == nullptr || backlog.waited > slot->waited) slot = &backlog;
    }
  }
  warned_ = std::move(still_warned);
  return latest;
}

void StallDetector::review_delays(Findings& findings) {
  for (const auto& [scope, late] : find_latest()) {
    if (config_.stall_shutdown > 0ms && late->waited >= config_.stall_shutdown) {
      const std::vector<int> missing = missing_from(*late);
      findings.verdict = {
          .culprit = missing.empty() ? config_.placement.rank : missing.front(),
          .reason = fmt::format(
              "{} has waited {} s, the limit set by ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS. {}",
              late->oldest, seconds(config_.stall_shutdown), name_missing(*late, missing))};
      return;
    }
    if (config_.stall_warning == 0ms || late->waited < config_.stall_warning ||
        !warned_.try_emplace(scope, late->oldest_key).second) {
      continue;
    }
    findings.warnings.push_back(fmt::format(
        "{}{} has waited {} s. {}", late->oldest,
        late->keys.size() > 1 ? fmt::format(" (with {} more)", late->keys.size() - 1) : "",
        seconds(config_.stall_warning), name_missing(*late, missing_from(*late))));
  }
}

}  // namespace roundel::watch
