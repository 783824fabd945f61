#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "core/task.h"
#include "transport/departure.h"
#include "transport/point_to_point.h"

namespace roundel::cluster {

/// The most chunks of a collective that are on their way at once.
inline constexpr std::size_t kMaxSlots = 16;

/// A process set's kinds of message. The last two have one tag for each slot.
enum class Tag : std::uint8_t {
  kFarewell = 0,
  kKnock = 1,
  kLetter = 2,
  kLetterRest = 3,
  kInward = 4,
  kOutward = kInward + kMaxSlots,
};
inline constexpr int kTagsPerSet = static_cast<int>(Tag::kOutward) + kMaxSlots;

constexpr Tag in_slot(Tag tag, std::size_t slot) {
  return static_cast<Tag>(static_cast<std::size_t>(tag) + slot);
}

/// One process set's share of the network, and what it knows of members that have gone.
///
/// All members run the same tasks in the same order, so they can count them. One that stops sends
/// others a *farewell* with the number that it has completed: those can still complete
/// everywhere, in whatever order the messages arrive, and the next one cannot.
class Link {
 public:
  Link(std::shared_ptr<PointToPoint> network, std::vector<int> ranks, std::size_t self,
       int first_tag);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  void send(const std::shared_ptr<MessageBuffer>& buffer, std::span<const std::byte> bytes,
            std::size_t member, Tag tag);
  /// A `send` for which this rank awaits nothing in return. Open MPI would take such messages
  /// without limit, and keep a copy of all that the receiver is not ready for. So now and then one
  /// finishes only when the receiver has come to it.
  void send_paced(const std::shared_ptr<MessageBuffer>& buffer, std::span<const std::byte> bytes,
                  std::size_t member, Tag tag);
  void receive(const std::shared_ptr<MessageBuffer>& buffer, std::span<std::byte> bytes,
               std::size_t member, Tag tag);
  /// For `co_await`, inside a task that `run` runs.
  auto settled(const MessageBuffer& buffer) {
    return Until([this, &buffer] { return buffer.settled() && ++activity_ != 0; });
  }

  /// Runs one of the set's tasks, and polls the network for it.
  Task run(Task task);
  /// Polls the network. Returns whether the task that runs, or else the next, is bound to fail.
  bool doomed();
  [[nodiscard]] std::uint64_t activity() const { return activity_; }

  void say_farewell(const Departure& departure);
  /// Whether `say_farewell` told that member.
  [[nodiscard]] bool has_told(std::size_t member) const { return told_.contains(member); }

 private:
  bool advance(Task& task);
  void await_farewell();
  [[nodiscard]] int number(Tag tag) const { return first_tag_ + static_cast<int>(tag); }

  std::shared_ptr<PointToPoint> network_;
  std::vector<int> ranks_;
  std::size_t self_;
  int first_tag_;

  /// By member: the bytes that `send_paced` has sent since it last waited for that member.
  std::vector<std::size_t> unconfirmed_;
  std::uint64_t activity_ = 0;
  std::uint64_t completed_ = 0;
  bool running_ = false;
  bool said_farewell_ = false;
  std::shared_ptr<MessageBuffer> farewell_;
  /// The members whose farewells have come. They may be dead by now, and get none in return.
  std::set<std::size_t> departed_;
  std::set<std::size_t> told_;
  /// How many tasks can complete, and why no more can.
  std::uint64_t possible_ = UINT64_MAX;
  std::optional<Departure> loss_;
};

}  // namespace roundel::cluster
