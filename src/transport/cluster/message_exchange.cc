#include "transport/cluster/message_exchange.h"

#include <algorithm>
#include <cstring>

namespace roundel::cluster {
namespace {

// A letter is its bundle's length and then the bundle. What does not fit in the first message, for
// which a receive is posted before its length is known, follows in others.
using Length = std::uint64_t;
constexpr std::size_t kFirstMessageBytes = kEagerBytesOfPair + 1024;

/// A bundle is a list of these, each followed by the message.
struct Run {
  std::uint32_t members;
  std::uint32_t bytes;
};

/// Calls `transfer` for each message that carries a part of `bytes`.
template <typename Transfer>
void in_messages(std::span<std::byte> bytes, Transfer transfer) {
  for (std::size_t at = 0; at < bytes.size(); at += PointToPoint::kMaxMessageBytes) {
    transfer(bytes.subspan(at, std::min(PointToPoint::kMaxMessageBytes, bytes.size() - at)));
  }
}

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

MessageExchange::MessageExchange(Link& link, Channel& local, const HostMap& host_map)
    : link_(link), local_(local), host_map_(host_map), local_inbox_(host_map.neighbours().size()) {
  const std::size_t hosts = host_map.hosts();
  const auto residents_at = [&](std::size_t distance) -> const std::vector<std::size_t>& {
    return host_map.residents((host_map.home() + distance) % hosts);
  };
  for (std::size_t distance = 0; distance < hosts; ++distance) {
    starts_.push_back(order_.size());
    std::ranges::copy(residents_at(distance), std::back_inserter(order_));
  }
  starts_.push_back(order_.size());
  if (host_map.self() != order_[0]) return;

  for (std::size_t distance = 1; distance < hosts; distance *= 2) {
    const Hop& hop = hops_.emplace_back(
        Hop{distance, residents_at(hosts - distance)[0], residents_at(distance)[0],
            std::make_shared<MessageBuffer>(kFirstMessageBytes),
            std::make_shared<MessageBuffer>(kFirstMessageBytes),
            distance > 1 ? std::make_shared<MessageBuffer>(0) : nullptr});
    link_.receive(hop.letter, hop.letter->bytes(), hop.source, Tag::kLetter);
    if (hop.knock) link_.receive(hop.knock, {}, hop.source, Tag::kKnock);
  }
}

void MessageExchange::encode(std::span<const std::string> inbox, std::size_t first,
                             std::size_t count) {
  bundle_.clear();
  const std::size_t end = starts_[first + count];
  for (std::size_t next = starts_[first]; next < end;) {
    const std::string& message = inbox[order_[next]];
    if (message.size() > UINT32_MAX) throw Error("one round's operations take over 4 GiB to name");
    Run run{1, static_cast<std::uint32_t>(message.size())};
    for (++next; next < end && inbox[order_[next]] == message; ++next) ++run.members;
    bundle_.append(reinterpret_cast<const char*>(&run), sizeof run).append(message);
  }
}

void MessageExchange::decode(std::string_view bundle, std::span<std::string> inbox,
                             std::size_t first) const {
  for (std::size_t next = starts_[first]; !bundle.empty();) {
    Run run{};
    std::memcpy(&run, bundle.data(), sizeof run);
    for (std::uint32_t copy = 0; copy < run.members; ++copy) {
      inbox[order_[next++]] = bundle.substr(sizeof run, run.bytes);
    }
    bundle.remove_prefix(sizeof run + run.bytes);
  }
}

void MessageExchange::send_letter(Hop& hop, std::span<const std::string> inbox) {
  encode(inbox, 0, std::min(hop.distance, host_map_.hosts() - hop.distance));
  const Length length = bundle_.size();
  const std::size_t total = sizeof length + length;
  if (total > hop.outgoing->bytes().size()) hop.outgoing = std::make_shared<MessageBuffer>(total);
  const std::span<std::byte> letter = hop.outgoing->bytes().first(total);
  std::memcpy(letter.data(), &length, sizeof length);
  std::memcpy(letter.data() + sizeof length, bundle_.data(), length);
  const std::size_t first = std::min(total, kFirstMessageBytes);
  link_.send(hop.outgoing, letter.first(first), hop.target, Tag::kLetter);
  in_messages(letter.subspan(first), [&](std::span<std::byte> part) {
    link_.send(hop.outgoing, part, hop.target, Tag::kLetterRest);
  });
}

Task MessageExchange::among_leaders(std::span<std::string> inbox) {
  for (const Hop& hop : hops_) {
    if (hop.knock) link_.send(knocks_, {}, hop.target, Tag::kKnock);
  }
  for (Hop& hop : hops_) {
    send_letter(hop, inbox);
    co_await link_.settled(*hop.letter);
    std::shared_ptr<MessageBuffer> whole = hop.letter;
    Length length = 0;
    std::memcpy(&length, whole->bytes().data(), sizeof length);
    if (sizeof length + length > kFirstMessageBytes) {
      whole = std::make_shared<MessageBuffer>(sizeof length + length);
      std::ranges::copy(hop.letter->bytes(), whole->bytes().begin());
      in_messages(whole->bytes().subspan(kFirstMessageBytes), [&](std::span<std::byte> part) {
        link_.receive(whole, part, hop.source, Tag::kLetterRest);
      });
      co_await link_.settled(*whole);
    }
    decode(as_text(whole->bytes().subspan(sizeof length, length)), inbox, hop.distance);
    if (hop.knock) {
      co_await link_.settled(*hop.knock);
      link_.receive(hop.knock, {}, hop.source, Tag::kKnock);
    }
    link_.receive(hop.letter, hop.letter->bytes(), hop.source, Tag::kLetter);
  }
  for (const Hop& hop : hops_) co_await link_.settled(*hop.outgoing);
  co_await link_.settled(*knocks_);
}

Task MessageExchange::run(std::string_view message, std::span<std::string> inbox) {
  const std::vector<std::size_t>& neighbours = host_map_.neighbours();
  if (neighbours.size() == 1) {
    inbox[host_map_.self()] = message;
    co_await among_leaders(inbox);
    co_return;
  }

  co_await local_.exchange(message, local_inbox_);
  for (std::size_t index = 0; index < neighbours.size(); ++index) {
    inbox[neighbours[index]].swap(local_inbox_[index]);
  }
  const bool leads = !hops_.empty();
  if (leads) {
    co_await among_leaders(inbox);
    encode(inbox, 1, host_map_.hosts() - 1);
  }
  co_await local_.exchange(bundle_, local_inbox_);
  if (!leads) decode(local_inbox_[0], inbox, 1);
}

bool MessageExchange::wanted() const {
  return local_.exchange_wanted() || std::ranges::any_of(hops_, [](const Hop& hop) {
           return (hop.knock ? hop.knock : hop.letter)->settled();
         });
}

}  // namespace roundel::cluster
