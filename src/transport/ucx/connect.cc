#include "transport/ucx/connect.h"

#include <array>

#include <fmt/core.h>

#include "core/ranks.h"
#include "roundel/errors.h"
#include "roundel/store.h"
#include "transport/encoding.h"
#include "transport/ucx/interfaces.h"
#include "transport/ucx/loader.h"

namespace roundel::ucx {
namespace {

/// The hosts whose routes show the job's network, best first. The store's own host may reach it
/// over loopback, and a store in a file has no host, so the other ranks' addresses come next.
std::vector<std::string> find_landmarks(const Config& config, StoreMeeting& meeting) {
  const std::array near{config.store->host(), own_host_name()};
  const std::vector<std::string> addresses =
      meeting.allgather(route_to(near).value_or(Route{}).address);
  std::vector<std::string> landmarks{near[0]};
  for (std::size_t rank = 0; rank < addresses.size(); ++rank) {
    if (config.hosts[rank] != config.hosts[config.placement.rank]) {
      landmarks.push_back(addresses[rank]);
    }
  }
  landmarks.push_back(near[1]);
  return landmarks;
}

}  // namespace

std::shared_ptr<PointToPoint> connect(const Config& config, StoreMeeting& meeting) {
  const std::vector<std::string> landmarks = find_landmarks(config, meeting);
  const Environment environment = Environment::of_this_process();
  std::shared_ptr<Network> network;
  std::string own;
  try {
    const std::string interfaces = choose_interfaces(environment, landmarks);
    network = open(config.placement.rank, interfaces, environment);
    put_text(own, "");
    own += network->address();
  } catch (const Error& error) {
    put_text(own, error.what());
  }

  std::vector<std::string> addresses;
  for (const std::string& each : meeting.allgather(own)) {
    Reader reader(each);
    if (const std::string_view fault = reader.text(); !fault.empty()) {
      throw UsageError(fmt::format("{} cannot reach the other hosts: {}",
                                   name_rank(config, static_cast<int>(addresses.size())), fault));
    }
    addresses.emplace_back(reader.rest());
  }
  network->introduce(addresses);
  return network;
}

}  // namespace roundel::ucx
