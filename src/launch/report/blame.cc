#include "launch/report/blame.h"

#include <sys/wait.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "core/text.h"
#include "launch/process.h"
#include "launch/signals.h"
#include "os/words.h"

namespace roundel::launch {
namespace {

/// How long an interpreter with a framework loaded may take from its traceback to its exit.
constexpr std::chrono::seconds kLongestExit{2};

}  // namespace

bool Blame::Rank::exited_with_one() const { return exit && exit_code(exit->wait_status) == 1; }

// A rank prints its error before it closes its connections, and its peers print theirs after.
Blame::Time Blame::Rank::failed_at() const {
  if (failure) return failure->at;
  if (!exit) return Time::max();
  const Time last_words = exit->last_stderr.value_or(exit->at);
  return exited_with_one() && exit->at - last_words < kLongestExit ? last_words : exit->at;
}

void Blame::record_exit(int rank, int wait_status, Time now, std::optional<Time> last_stderr) {
  ranks_.at(rank).exit = {.wait_status = wait_status, .at = now, .last_stderr = last_stderr};
  has_failure_ = has_failure_ || wait_status != 0;
  in_init_.erase(rank);
  if (!earliest_leaver_ || ranks_[rank].inits() < ranks_[*earliest_leaver_].inits()) {
    earliest_leaver_ = rank;
  }
  fail_stranded_ranks(now);
}

void Blame::record_report(const Report& report, Time now) {
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < std::ssize(ranks_); };
  if (!is_rank(report.rank)) return;
  Rank& sender = ranks_[report.rank];
  const bool names_peer = is_rank(report.peer) && report.peer != report.rank;
  const bool is_loss =
      report.kind == Report::Kind::kLostPeer || report.kind == Report::Kind::kEndedPeer;
  if (report.kind == Report::Kind::kFailed && !sender.failure) {
    sender.failure = {.report = report, .at = now};
    has_failure_ = true;
  } else if (is_loss && names_peer && !sender.failure) {
    if (!sender.loss || now - sender.loss->at > Report::kRecoveryTime) {
      sender.loss = {.report = report, .at = now};
    }
  } else if (report.kind == Report::Kind::kSilentPeer && names_peer) {
    accusations_.push_back(report);
    has_failure_ = true;
  } else if (report.kind == Report::Kind::kStarting) {
    ++sender.inits_begun;
    in_init_.insert(report.rank);
    fail_stranded_ranks(now);
  } else if (report.kind == Report::Kind::kStarted) {
    ++sender.inits_ended;
    in_init_.erase(report.rank);
  }
}

void Blame::fail_stranded_ranks(Time now) {
  if (!earliest_leaver_ || has_failure_) return;
  for (const int rank : in_init_) {
    Rank& waiter = ranks_[rank];
    if (waiter.inits() <= ranks_[*earliest_leaver_].inits()) continue;
    waiter.failure = waiter.loss = {.report = {.rank = rank, .peer = *earliest_leaver_}, .at = now};
    has_failure_ = true;
  }
}

std::optional<int> Blame::leaving_rank() const {
  if (!has_failure_ || has_silent_rank()) return std::nullopt;
  const int first = failures().front().rank;
  return ranks_[first].exit ? std::nullopt : std::optional(first);
}

// Status 1 alone is what a program gives that has lost a peer and cannot report it.
bool Blame::is_settled() const {
  if (!has_failure_ || has_silent_rank()) return false;  // The other side has yet to vote.
  const Rank& first = ranks_[failures().front().rank];
  return first.exit && (first.failure || !first.exited_with_one());
}

std::vector<Failure> Blame::failures() const {
  if (has_silent_rank()) return {silent_failure()};
  std::map<int, int> dependents;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (!ranks_[rank].has_failed()) continue;
    int root = rank;
    int dependent = rank;
    // Ranks that name each other lead back to where the walk began.
    for (std::set<int> seen; seen.insert(root).second;) {
      if (const auto peer = explained_by(root)) dependent = std::exchange(root, *peer);
    }
    const auto entry = dependents.emplace(root, dependent).first;
    if (entry->second == root) entry->second = dependent;
  }
  std::vector<Failure> found;
  found.reserve(dependents.size());
  for (const auto& [root, dependent] : dependents) found.push_back(describe(root, dependent));
  std::ranges::sort(found, {}, [&](const Failure& failure) {
    const Rank& own = ranks_[failure.rank];
    return std::tuple(!own.has_failed(), own.failed_at(), failure.rank);
  });
  if (found.empty() || ranks_[found.front().rank].failure) return found;
  // Without a report, prefer an end that a lost peer does not explain.
  const auto odd = std::ranges::find_if(
      found, [](const Failure& failure) { return failure.exit_code.value_or(0) > 1; });
  if (odd != found.end()) std::rotate(found.begin(), odd, odd + 1);
  return found;
}

std::optional<int> Blame::explained_by(int rank) const {
  const Rank& own = ranks_[rank];
  if (!own.loss) return std::nullopt;
  const int peer = own.loss->report.peer;
  const bool has_coped = own.has_failed() && !ranks_[peer].has_failed() &&
                         own.failed_at() - own.loss->at > Report::kRecoveryTime;
  return has_coped ? std::nullopt : std::optional(peer);
}

bool Blame::saw_ordinary_end(int dependent, int rank) const {
  const std::optional<Heard>& loss = ranks_[dependent].loss;
  return loss && loss->report.peer == rank && loss->report.kind == Report::Kind::kEndedPeer;
}

// Across a cut link each side names the other. The one that is named more often is the smaller.
Failure Blame::silent_failure() const {
  std::map<int, int> votes;
  for (const Report& accusation : accusations_) {
    ++votes[accusation.peer];
    --votes[accusation.rank];
  }
  const Report& chosen = *std::ranges::max_element(
      accusations_, {}, [&](const Report& accusation) { return votes[accusation.peer]; });
  return {.rank = chosen.peer,
          .cause = fmt::format("it is frozen or its link is cut: rank {} heard nothing from it "
                               "within the peer timeout",
                               chosen.rank)};
}

Failure Blame::describe(int rank, int dependent) const {
  const Rank& own = ranks_[rank];
  Failure failure{.rank = rank, .cause = "it left the job"};
  if (own.exit) {
    const int status = own.exit->wait_status;
    failure.exit_code = exit_code(status);
    failure.cause = WIFSIGNALED(status)
                        ? "it was killed by " + signal_name(WTERMSIG(status))
                        : fmt::format("it exited with status {}", exit_code(status));
  }
  if (own.failure && !trim(own.failure->report.text).empty()) {
    failure.cause = one_line(trim(own.failure->report.text));
  } else if (!own.has_failed()) {
    failure.cause += fmt::format(" while rank {} needed it", dependent);
  } else if (own.exit && WIFSIGNALED(own.exit->wait_status) && saw_ordinary_end(dependent, rank)) {
    // MPICH can crash a rank that waits for peers which have failed for want of it.
    failure.cause = fmt::format("it left the job while rank {} needed it, and then {}", dependent,
                                failure.cause);
  }
  return failure;
}

}  // namespace roundel::launch
