#include "transport/cluster/network_pipe.h"

#include <array>
#include <cstring>

namespace roundel::cluster {
namespace {

/// Begins each message. 0 ends the pipe, and is followed by a Departure.
using Length = std::uint64_t;

class NetworkPipe final : public Pipe {
 public:
  NetworkPipe(std::shared_ptr<PointToPoint> network, int peer, std::size_t staging_bytes)
      : network_(std::move(network)), peer_(peer), slot_bytes_(slot_bytes(staging_bytes)) {
    post_receives();
  }

  std::span<std::byte> room() override {
    std::shared_ptr<MessageBuffer>& next = outgoing_[sent_ % kSlots];
    if (!next) next = std::make_shared<MessageBuffer>(slot_bytes_);
    return next->settled() ? next->bytes().subspan(sizeof(Length)) : std::span<std::byte>();
  }
  void send(std::size_t bytes) override {
    const std::shared_ptr<MessageBuffer>& next = outgoing_[sent_++ % kSlots];
    const Length length = bytes;
    std::memcpy(next->bytes().data(), &length, sizeof length);
    network_->send(next, next->bytes().first(sizeof length + bytes), peer_, kPipeTag,
                   PointToPoint::Finish::kWhenCopied);
  }

  std::span<const std::byte> front() override {
    const MessageBuffer& next = *incoming_[read_ % kSlots];
    if (!next.settled()) {
      require_connection();
      return {};
    }
    Length length = 0;
    std::memcpy(&length, next.bytes().data(), sizeof length);
    const std::span<const std::byte> content = next.bytes().subspan(sizeof length);
    if (length == 0) {
      Reader record({reinterpret_cast<const char*>(content.data()), content.size()});
      throw DepartureError(Departure::read(record));
    }
    if (sizeof length + length == slot_bytes_) receives_ahead_ = kSlots;
    return content.first(length);
  }
  void pop() override {
    ++read_;
    post_receives();
  }

 private:
  void post_receives() {
    for (; posted_ < read_ + receives_ahead_; ++posted_) {
      std::shared_ptr<MessageBuffer>& next = incoming_[posted_ % kSlots];
      const std::size_t bytes = std::max(slot_bytes_, sizeof(Length) + Departure::kMaxBytes);
      if (!next) next = std::make_shared<MessageBuffer>(bytes);
      network_->receive(next, next->bytes(), peer_, kPipeTag);
    }
  }

  void require_connection() const {
    for (const PointToPoint::Failure& failure : network_->failures()) {
      if (failure.rank == peer_) throw DepartureError(failure.departure());
    }
  }

  std::shared_ptr<PointToPoint> network_;
  int peer_;
  std::size_t slot_bytes_;
  std::array<std::shared_ptr<MessageBuffer>, kSlots> outgoing_;
  std::array<std::shared_ptr<MessageBuffer>, kSlots> incoming_;
  std::size_t sent_ = 0;
  std::size_t read_ = 0;
  std::size_t posted_ = 0;
  /// Every open receive slows every poll, so there is one until the peer sends something large.
  std::size_t receives_ahead_ = 1;
};

}  // namespace

std::unique_ptr<Pipe> open_pipe(std::shared_ptr<PointToPoint> network, int peer,
                                std::size_t staging_bytes) {
  return std::make_unique<NetworkPipe>(std::move(network), peer, staging_bytes);
}

void end_pipe(PointToPoint& network, int peer, const Departure& departure) {
  const std::string message = std::string(sizeof(Length), '\0') + departure.encode();
  const auto buffer = std::make_shared<MessageBuffer>(message.size());
  std::memcpy(buffer->bytes().data(), message.data(), message.size());
  network.send(buffer, buffer->bytes(), peer, kPipeTag, PointToPoint::Finish::kWhenCopied);
}

}  // namespace roundel::cluster
