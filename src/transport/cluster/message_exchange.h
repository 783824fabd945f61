#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/cluster/host_map.h"
#include "transport/cluster/link.h"
#include "transport/transport.h"

namespace roundel::cluster {

/// See `eager_share`. A transfer of its own would cost two more trips over the network.
inline constexpr std::size_t kEagerBytesOfPair = std::size_t{24} << 10;

/// Channel::exchange across hosts, in O(log hosts) messages.
///
/// Each host's members pool their messages in shared memory, and the first of them, the *leader*,
/// speaks for all. In hop k a leader sends all it knows, in a *letter*, to the host 2^k places
/// before its own, so what each knows doubles. Equal messages of consecutive members travel once,
/// and so a letter stays short however many ranks present the same operations.
///
/// A host that has no news of its own joins an exchange when it hears of one. So that this spreads
/// in log time too, a leader that begins *knocks* at every host that gets a later letter from it.
class MessageExchange {
 public:
  /// `local` connects this host's members.
  MessageExchange(Link& link, Channel& local, const HostMap& host_map);

  Task run(std::string_view message, std::span<std::string> inbox);
  [[nodiscard]] bool wanted() const;

 private:
  struct Hop {
    std::size_t distance;
    std::size_t target;
    std::size_t source;
    std::shared_ptr<MessageBuffer> outgoing;
    // Receives are always posted for these two, which is how `wanted` learns of an exchange.
    std::shared_ptr<MessageBuffer> letter;
    std::shared_ptr<MessageBuffer> knock;
  };

  Task among_leaders(std::span<std::string> inbox);
  void send_letter(Hop& hop, std::span<const std::string> inbox);
  /// Leaves in `bundle_` the messages of `count` hosts, from `first` places after this one.
  void encode(std::span<const std::string> inbox, std::size_t first, std::size_t count);
  void decode(std::string_view bundle, std::span<std::string> inbox, std::size_t first) const;

  Link& link_;
  Channel& local_;
  const HostMap& host_map_;
  /// The members, host after host, beginning with this host; and where each host's begin.
  std::vector<std::size_t> order_;
  std::vector<std::size_t> starts_;
  /// Empty unless this rank is a leader.
  std::vector<Hop> hops_;
  std::shared_ptr<MessageBuffer> knocks_ = std::make_shared<MessageBuffer>(0);
  std::vector<std::string> local_inbox_;
  std::string bundle_;
};

}  // namespace roundel::cluster
