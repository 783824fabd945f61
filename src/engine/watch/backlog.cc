#include "engine/watch/backlog.h"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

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
  snapshot.uninterruptible = describe(request);
  snapshot.uninterruptible_since = since;
}

struct Entry {
  Operation* operation;
  std::uint64_t key;
};

void add_entries(Backlog backlog, std::span<const Entry> entries, Operation::Time now,
                 Snapshot& snapshot) {
  const Entry* oldest = nullptr;
  std::pair<bool, Operation::Time> seniority;
  for (const Entry& entry : entries) {
    Operation& operation = *entry.operation;
    const Operation::Time since = operation.waiting_since.value_or(now);
    operation.waiting_since = since;
    backlog.keys.push_back(entry.key);
    backlog.on_gpu = backlog.on_gpu || operation.gpu_work != nullptr;
    backlog.under_way = backlog.under_way || backlog.on_gpu || operation.transferring;
    // Nobody waits for a declined operation.
    if (operation.declined) continue;
    add_waiter(operation, since, snapshot);
    if (const std::pair own(operation.is_join(), since); oldest == nullptr || own < seniority) {
      oldest = &entry;
      seniority = own;
    }
  }
  std::ranges::sort(backlog.keys);
  if (oldest != nullptr) {
    backlog.oldest = describe(oldest->operation->request);
    backlog.oldest_key = oldest->key;
    backlog.oldest_is_join = seniority.first;
    backlog.waited = std::chrono::duration_cast<std::chrono::milliseconds>(now - seniority.second);
  }
  snapshot.backlogs.push_back(std::move(backlog));
}

}  // namespace

void add_backlog(Backlog backlog, const Operations& unfinished, Operation::Time now,
                 Snapshot& snapshot) {
  std::vector<Entry> entries;
  entries.reserve(unfinished.size());
  for (const auto& operation : unfinished) entries.push_back({operation.get(), key_of(*operation)});
  add_entries(std::move(backlog), entries, now, snapshot);
}

void add_backlog(Backlog backlog, int rank, std::span<const Message> unfinished,
                 Operation::Time now, Snapshot& snapshot) {
  std::vector<Entry> entries;
  entries.reserve(unfinished.size());
  for (const auto& [operation, set] : unfinished) {
    const Request& request = operation->request;
    const int sender = request.collective == Collective::kSend ? rank : backlog.peer;
    entries.push_back({operation, hash(fmt::format("{} {} {}", set, sender, request.tag))});
  }
  add_entries(std::move(backlog), entries, now, snapshot);
}

}  // namespace roundel::watch
