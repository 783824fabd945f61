#include "engine/group_making.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <mutex>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/hash.h"
#include "engine/set_ids.h"
#include "engine/watch/stall_detector.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

struct Proposal {
  Reservation reservation;
  /// The first member's counts.
  std::int64_t id = 0;
};

template <typename Value>
TensorView bytes_of(std::span<Value> values) {
  return {values.data(), DType::kUint8, {static_cast<std::int64_t>(values.size_bytes())}};
}

/// By rank.
std::vector<Proposal> gather_from_all(const Group& world, Proposal own, std::string name) {
  const Result gathered =
      world.allgather({bytes_of(std::span(&own, 1))}, {.name = std::move(name)});
  std::vector<Proposal> proposals(world.size());
  std::memcpy(proposals.data(), gathered.outputs[0].data(), proposals.size() * sizeof own);
  return proposals;
}

/// By member. The first collects them, and hands them round.
std::vector<Proposal> gather_from_members(const Group& world, const std::vector<int>& ranks,
                                          Proposal own, const std::string& name) {
  // So ranks that make different groups do not take each other's messages.
  const std::int64_t tag = -1 - static_cast<std::int64_t>(hash(fmt::format("{}", ranks)) >> 2U);
  std::vector<Proposal> proposals(ranks.size(), own);
  std::vector<Pending> started;
  const auto start = [&](Collective collective, std::span<Proposal> values, int peer) {
    auto [data, dtype, shape] = bytes_of(values);
    void* const output = collective == Collective::kReceive ? data : nullptr;
    started.push_back(world.start({.collective = collective,
                                   .name = name,
                                   .operands = {{data, output, dtype, shape}},
                                   .peer = peer,
                                   .tag = tag}));
  };
  const auto wait = [&] {
    for (Pending& each : started) each.wait();
    started.clear();
  };
  if (world.rank() != ranks.front()) {
    start(Collective::kSend, {&own, 1}, ranks.front());
    wait();
    start(Collective::kReceive, proposals, ranks.front());
  } else {
    // One at a time, since a failure would have to wait for the rest.
    for (std::size_t member = 1; member < ranks.size(); ++member) {
      start(Collective::kReceive, {&proposals[member], 1}, ranks[member]);
      wait();
    }
    for (const int rank : std::span(ranks).subspan(1)) start(Collective::kSend, proposals, rank);
  }
  wait();
  return proposals;
}

}  // namespace

void require_valid_ranks(const std::vector<int>& ranks, int size) {
  if (ranks.empty() || ranks.front() < 0 || ranks.back() >= size ||
      std::ranges::adjacent_find(ranks) != ranks.end()) {
    throw UsageError(fmt::format(
        "a process set needs one or more different ranks from 0 to {}, not {}", size - 1, ranks));
  }
}

std::shared_ptr<ProcessSet> open_set_with_all(Engine& engine, const Group& world,
                                              std::vector<int> ranks) {
  SetIds& ids = engine.set_ids();
  const std::scoped_lock lock(ids.opening);
  const std::vector<Proposal> proposals =
      gather_from_all(world, {engine.reserve(ranks)}, "roundel.process_sets");
  std::vector<Reservation> reservations;
  reservations.reserve(ranks.size());
  for (const int rank : ranks) reservations.push_back(proposals[rank].reservation);
  return engine.open_set(++ids.with_all, std::move(ranks), reservations);
}

std::shared_ptr<ProcessSet> open_set_among_members(Engine& engine, const Group& world,
                                                   std::vector<int> ranks) {
  if (!std::ranges::binary_search(ranks, world.rank())) {
    throw UsageError(
        fmt::format("rank {} cannot make a group of the ranks {}", world.rank(), ranks));
  }
  SetIds& ids = engine.set_ids();
  const std::scoped_lock lock(ids.opening);
  const Proposal own{engine.reserve(ranks),
                     id_of_group(ids.among_members++, world.rank(), world.size())};
  const std::string name = fmt::format("a new group of the ranks {}", watch::list_ranks(ranks));
  const std::vector<Proposal> proposals = std::ssize(ranks) == world.size()
                                              ? gather_from_all(world, own, name)
                                              : gather_from_members(world, ranks, own, name);
  if (proposals[0].id < std::numeric_limits<int>::min()) {
    throw UsageError(fmt::format("a rank of this job can make at most {} groups",
                                 std::numeric_limits<int>::max() / 2 / world.size()));
  }
  std::vector<Reservation> reservations;
  reservations.reserve(ranks.size());
  for (const Proposal& proposal : proposals) reservations.push_back(proposal.reservation);
  return engine.open_set(static_cast<int>(proposals[0].id), std::move(ranks), reservations);
}

}  // namespace roundel
