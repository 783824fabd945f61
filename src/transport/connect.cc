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

namespace roundel {
namespace {

/// What each rank tells all the others through MPI. Later protocols keep its size.
struct Greeting {
  SharedSettings settings;
  std::uint64_t token = 0;
  std::array<char, 160> host{};
};

/// Fills in the hosts, and an id for the ranks of this one.
std::shared_ptr<PointToPoint> meet_through_mpi(Config& config, const std::vector<int>& members,
                                               int rank) {
  std::random_device random;
  Greeting own{SharedSettings(config), (std::uint64_t{random()} << 32U) | random()};
  own_host_identity().copy(own.host.data(), own.host.size());
  std::vector<Greeting> greetings(members.size());
  std::shared_ptr<PointToPoint> network =
      mpi::connect(config, members, std::as_bytes(std::span(&own, 1)),
                   std::as_writable_bytes(std::span(greetings)));
  if (std::ssize(members) == config.placement.size) mpi::unlink_mpich_memory();
  std::map<decltype(own.host), int> numbers;
  for (int other = 0; other < std::ssize(greetings); ++other) {
    require_same_settings(own.settings, rank, greetings[other].settings, other);
    const auto [known, is_new] = numbers.try_emplace(greetings[other].host, numbers.size());
    config.hosts[other] = known->second;
    const std::string_view identity(known->first.data(), known->first.size());
    if (is_new) config.host_names.push_back(printable(identity.substr(0, identity.find(' '))));
  }
  config.job_id = fmt::format("mpi-{:016x}-{}", greetings[0].token, config.hosts[rank]);
  return numbers.size() > 1 ? network : nullptr;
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
  const bool through_mpi = config.job_id.empty() && config.placement.size > 1;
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
  std::shared_ptr<PointToPoint> network =
      through_mpi ? meet_through_mpi(config, members, rank) : nullptr;
  if (!through_mpi) config.host_names = {printable(own_host_name())};
  require_room_on_hosts(config.hosts);
  config.placement = place(config.hosts, rank);
  std::unique_ptr<Transport> local = shm::make_transport(config, shm::meet(config));
  if (!network) return local;
  return cluster::make_transport(config, std::move(local), std::move(network));
}

}  // namespace roundel
