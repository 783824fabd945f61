#include "transport/connect.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <random>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/hash.h"
#include "core/host_identity.h"
#include "core/log.h"
#include "core/ranks.h"
#include "roundel/errors.h"
#include "transport/cluster/cluster_transport.h"
#include "transport/mpi/leftovers.h"
#include "transport/mpi/session.h"
#include "transport/shared_settings.h"
#include "transport/shm/shm_transport.h"
#include "transport/store_meeting.h"
#include "transport/ucx/connect.h"

namespace roundel {
namespace {

/// What each rank tells all the others. Later protocols keep its size.
struct Greeting {
  Greeting() = default;
  explicit Greeting(const Config& config) : settings(config) {
    std::random_device random;
    token = (std::uint64_t{random()} << 32U) | random();
    own_host_identity().copy(host.data(), host.size());
  }

  SharedSettings settings;
  std::uint64_t token = 0;
  std::array<char, 160> host{};
};

/// Fills in the hosts, and an id for the ranks of this one. Returns whether there are several.
bool read_greetings(Config& config, std::span<const Greeting> greetings, int rank) {
  std::map<decltype(Greeting::host), int> numbers;
  for (int other = 0; other < std::ssize(greetings); ++other) {
    require_same_settings(greetings[rank].settings, rank, greetings[other].settings, other);
    const auto [known, is_new] = numbers.try_emplace(greetings[other].host, numbers.size());
    config.hosts[other] = known->second;
    const std::string_view identity(known->first.data(), known->first.size());
    if (is_new) config.host_names.push_back(printable(identity.substr(0, identity.find(' '))));
  }
  config.job_id = fmt::format("{}-{:016x}-{}", config.store ? "store" : "mpi", greetings[0].token,
                              config.hosts[rank]);
  return numbers.size() > 1;
}

std::shared_ptr<PointToPoint> meet_through_mpi(Config& config, const std::vector<int>& members,
                                               int rank) {
  const Greeting own(config);
  std::vector<Greeting> greetings(members.size());
  std::shared_ptr<PointToPoint> network =
      mpi::connect(config, members, std::as_bytes(std::span(&own, 1)),
                   std::as_writable_bytes(std::span(greetings)));
  if (std::ssize(members) == config.placement.size) mpi::unlink_mpich_memory();
  return read_greetings(config, greetings, rank) ? network : nullptr;
}

std::shared_ptr<PointToPoint> meet_through_store(Config& config) {
  StoreMeeting meeting(config);
  const Greeting own(config);
  std::vector<Greeting> greetings;
  for (const std::string& each :
       meeting.allgather({reinterpret_cast<const char*>(&own), sizeof own})) {
    each.copy(reinterpret_cast<char*>(&greetings.emplace_back()), sizeof own);
  }
  if (!read_greetings(config, greetings, config.placement.rank)) return nullptr;
  return ucx::connect(config, meeting);
}

void require_room_on_hosts(const std::vector<int>& hosts) {
  std::map<int, int> ranks;
  for (const int host : hosts) ++ranks[host];
  for (const auto& [host, count] : ranks) {
    if (count <= kMaxRanksPerHost) continue;
    throw UsageError(
        fmt::format("{} ranks on one host is above the limit of {}", count, kMaxRanksPerHost));
  }
}

}  // namespace

Placement place(const std::vector<int>& hosts, int rank) {
  const int home = hosts[rank];
  std::vector<int> sizes(std::ranges::max(hosts) + 1);
  for (const int host : hosts) ++sizes[host];
  const auto local_rank = static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank, home));
  const auto with_this_local_rank = [&](auto end) {
    return static_cast<int>(
        std::count_if(sizes.begin(), end, [&](int size) { return size > local_rank; }));
  };
  return {.rank = rank,
          .size = static_cast<int>(hosts.size()),
          .local_rank = local_rank,
          .local_size = sizes[home],
          .cross_rank = with_this_local_rank(sizes.begin() + home),
          .cross_size = with_this_local_rank(sizes.end()),
          .homogeneous = std::ranges::min(sizes) == std::ranges::max(sizes)};
}

std::unique_ptr<Transport> connect(Config& config) {
  if (config.launcher == Launcher::kOpenMpi) mpi::die_with_open_mpi();
  const bool through_store = config.store && config.placement.size > 1;
  const bool through_mpi = !config.store && config.job_id.empty() && config.placement.size > 1;
  if (config.launcher == Launcher::kMpich && !config.supervised && !config.job_id.empty()) {
    mpi::abort_mpich_on_failure();
  }
  std::vector<int> members = config.members;
  if (members.empty()) {
    members.resize(config.placement.size);
    std::iota(members.begin(), members.end(), 0);
  } else if (!through_mpi) {
    config.job_id = fmt::format("{:016x}", hash(fmt::format("{} {}", config.job_id, members)));
  }
  const auto found = std::ranges::find(members, config.placement.rank);
  if (found == members.end()) {
    // The members cannot start MPI without this rank.
    if (through_mpi) mpi::start(config);
    throw UsageError(fmt::format(
        "rank {} cannot join a job of the ranks {}; give each rank a list that holds it",
        config.placement.rank, members));
  }

  const auto rank = static_cast<int>(found - members.begin());
  config.hosts.assign(members.size(), 0);
  config.host_names.clear();
  std::shared_ptr<PointToPoint> network;
  if (through_store) {
    network = meet_through_store(config);
  } else if (through_mpi) {
    network = meet_through_mpi(config, members, rank);
  } else {
    config.host_names = {printable(own_host_name())};
  }
  config.store = nullptr;
  require_room_on_hosts(config.hosts);
  config.placement = place(config.hosts, rank);
  std::unique_ptr<Transport> local = shm::make_transport(config, shm::meet(config));
  if (!network) return local;
  return cluster::make_transport(config, std::move(local), std::move(network));
}

}  // namespace roundel
