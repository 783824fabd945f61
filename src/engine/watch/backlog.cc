#include "engine/watch/backlog.h"

#include <algorithm>
#include <utility>

#include "core/hash.h"
#include "engine/matcher.h"

namespace roundel::watch {
namespace {

using namespace std::chrono_literals;

/// A thread that goes on waiting falls asleep afresh well within this time.
constexpr auto kSleepsLast = 600ms;

std::uint64_t key_of(const Operation& operation) {
  const Request& request = operation.request;
  const bool joins = operation.is_join();
  return hash(pairing_kind(request.collective, joins) + (joins ? "" : request.name));
}

void add_waiter(const Operation& operation, Operation::Time since, Snapshot& snapshot) {
  const Request& request = operation.request;
  const int sleeper = operation.sleeper;
  const bool slept_on =
      sleeper != 0 && Operation::Time::clock::now() - operation.slept_at.load() < kSleepsLast;
  if (slept_on) snapshot.waiters.push_back(sleeper);
  snapshot.in_graph = snapshot.in_graph || request.from_graph;
  if (!request.from_graph && !(slept_on && operation.holds_thread)) return;
  if (operation.transferring) return;  // It will end by itself.
  if (!snapshot.uninterruptible.empty() && snapshot.uninterruptible_since <= since) return;
  snapshot.uninterruptible = describe(request.collective, request.name);
  snapshot.uninterruptible_since = since;
}

}  // namespace

void add_backlog(Backlog backlog, const Operations& unfinished, Operation::Time now,
                 Snapshot& snapshot) {
  const Operation* oldest = nullptr;
  std::pair<bool, Operation::Time> seniority;
  for (const std::shared_ptr<Operation>& operation : unfinished) {
    const Operation::Time since = operation->waiting_since.value_or(now);
    operation->waiting_since = since;
    backlog.keys.push_back(key_of(*operation));
    backlog.on_gpu = backlog.on_gpu || operation->gpu_work != nullptr;
    backlog.under_way = backlog.under_way || backlog.on_gpu || operation->transferring;
    // Nobody waits for a declined operation.
    if (operation->declined) continue;
    add_waiter(*operation, since, snapshot);
    if (const std::pair own(operation->is_join(), since); oldest == nullptr || own < seniority) {
      oldest = operation.get();
      seniority = own;
    }
  }
  std::ranges::sort(backlog.keys);
  if (oldest != nullptr) {
    backlog.oldest = describe(oldest->request.collective, oldest->request.name);
    backlog.oldest_key = key_of(*oldest);
    backlog.oldest_is_join = seniority.first;
    backlog.waited = std::chrono::duration_cast<std::chrono::milliseconds>(now - seniority.second);
  }
  snapshot.backlogs.push_back(std::move(backlog));
}

}  // namespace roundel::watch
