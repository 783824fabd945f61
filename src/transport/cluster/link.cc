#include "transport/cluster/link.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>

#include <fmt/core.h>

namespace roundel::cluster {
namespace {

/// How far all its senders together may be ahead of a receiver, besides their chunks in flight.
constexpr std::size_t kMostBytesAhead = std::size_t{16} << 20;

/// Two numbers, the sender's completed tasks and its place among the members, and its Departure.
constexpr std::size_t kMaxFarewellBytes = 20 + Departure::kMaxBytes;

// In a large job, telling everybody would open a connection between every two ranks just to end it.
// Those who are told pass the news on when it fails a task of theirs, and until they run one, no
// task can complete anyway.
bool hears_farewell(std::size_t member, std::size_t sender, std::size_t members) {
  constexpr std::size_t kNear = 8;
  const std::size_t ahead = (member + members - sender) % members;
  const std::size_t distance = std::min(ahead, members - ahead);
  return distance > 0 && (distance <= kNear || std::has_single_bit(distance));
}

}  // namespace

Link::Link(std::shared_ptr<PointToPoint> network, std::vector<int> ranks, std::size_t self,
           int first_tag)
    : network_(std::move(network)),
      ranks_(std::move(ranks)),
      self_(self),
      first_tag_(first_tag),
      unconfirmed_(ranks_.size()),
      farewell_(std::make_shared<MessageBuffer>(kMaxFarewellBytes)) {
  await_farewell();
}

// A set that all members remove together needs no farewell.
Link::~Link() {
  const int rank = ranks_[self_];
  if (running_) say_farewell(Departure::ended(rank, fmt::format("rank {}", rank)));
  network_->withdraw(first_tag_, first_tag_ + kTagsPerSet);
}

void Link::send(const std::shared_ptr<MessageBuffer>& buffer, std::span<const std::byte> bytes,
                std::size_t member, Tag tag) {
  network_->send(buffer, bytes, ranks_[member], number(tag), PointToPoint::Finish::kWhenCopied);
}

void Link::send_paced(const std::shared_ptr<MessageBuffer>& buffer,
                      std::span<const std::byte> bytes, std::size_t member, Tag tag) {
  unconfirmed_[member] += bytes.size();
  if (unconfirmed_[member] < kMostBytesAhead / ranks_.size())
    return send(buffer, bytes, member, tag);
  unconfirmed_[member] = 0;
  network_->send(buffer, bytes, ranks_[member], number(tag), PointToPoint::Finish::kWhenMet);
}

void Link::receive(const std::shared_ptr<MessageBuffer>& buffer, std::span<std::byte> bytes,
                   std::size_t member, Tag tag) {
  network_->receive(buffer, bytes, ranks_[member], number(tag));
}

Task Link::run(Task task) {
  running_ = true;
  co_await Until([&] { return advance(task); });
  running_ = false;
  ++completed_;
}

bool Link::advance(Task& task) {
  try {
    if (task.poll()) return true;
    if (!doomed()) return task.poll();
  } catch (const DepartureError& on_this_host) {
    // A neighbour may have left only because of a loss elsewhere, which is then the one to name.
    if (!doomed()) loss_ = on_this_host.departure();
  }
  throw DepartureError(loss_.value());  // NOLINT(bugprone-unchecked-optional-access): see doomed.
}

void Link::await_farewell() {
  network_->receive(farewell_, farewell_->bytes(), PointToPoint::kAnyRank, number(Tag::kFarewell));
}

bool Link::doomed() {
  network_->poll();
  if (!said_farewell_ && farewell_->settled()) {
    Reader farewell({reinterpret_cast<const char*>(farewell_->bytes().data()), kMaxFarewellBytes});
    const auto completed = farewell.number<std::uint64_t>();
    departed_.insert(farewell.number());
    if (completed < possible_) {
      possible_ = completed;
      loss_ = Departure::read(farewell);
    }
    await_farewell();  // Last, since the next may overwrite this one at once.
  }
  for (const PointToPoint::Failure& failure : network_->failures()) {
    if (possible_ <= completed_ || !std::ranges::binary_search(ranks_, failure.rank)) continue;
    possible_ = completed_;
    loss_ = failure.departure();
  }
  return possible_ <= completed_;
}

void Link::say_farewell(const Departure& departure) {
  if (std::exchange(said_farewell_, true)) return;
  if (!loss_ || !running_) loss_ = departure;
  const Departure& loss = *loss_;
  possible_ = 0;
  std::string farewell;
  put_number(farewell, completed_);
  put_number(farewell, self_);
  farewell += loss.encode();
  const auto buffer = std::make_shared<MessageBuffer>(farewell.size());
  std::memcpy(buffer->bytes().data(), farewell.data(), farewell.size());
  for (std::size_t member = 0; member < ranks_.size(); ++member) {
    if (departed_.contains(member) || ranks_[member] == loss.culprit) continue;
    if (!hears_farewell(member, self_, ranks_.size())) continue;
    send(buffer, buffer->bytes(), member, Tag::kFarewell);
    told_.insert(member);
  }
}

}  // namespace roundel::cluster
