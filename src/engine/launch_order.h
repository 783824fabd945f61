#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <utility>

namespace roundel {

/// Gives the launches of all process sets one order on all ranks, by Skeen's algorithm.
///
/// A set's members each propose a number above any that they have seen, and take the highest. A
/// rank launches when it holds no lower number, proposed or final. Only members are involved, and
/// they are in the middle of a round, so a proposal becomes final whatever their programs are
/// doing.
class LaunchOrder {
 public:
  /// One launch's place in the order, which it gives up when this is destroyed.
  class Ticket {
   public:
    Ticket(LaunchOrder& order, int set) : order_(order), place_(++order.highest_, set) {
      order_.waiting_.insert(place_);
    }
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket() { order_.waiting_.erase(place_); }

    [[nodiscard]] std::uint64_t number() const { return place_.first; }

    /// Takes another member's proposal into account.
    void raise_to(std::uint64_t number) {
      if (number <= place_.first) return;
      auto entry = order_.waiting_.extract(place_);
      entry.value().first = place_.first = number;
      order_.waiting_.insert(std::move(entry));
      order_.highest_ = std::max(order_.highest_, number);
    }

    /// Meaningful once every member's proposal has been seen.
    [[nodiscard]] bool is_next() const { return *order_.waiting_.begin() == place_; }

   private:
    LaunchOrder& order_;
    std::pair<std::uint64_t, int> place_;
  };

 private:
  std::uint64_t highest_ = 0;
  /// Numbers, each with the id of its set, which breaks ties.
  std::set<std::pair<std::uint64_t, int>> waiting_;
};

}  // namespace roundel
