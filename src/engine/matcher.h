#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <list>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/announcement.h"
#include "engine/operation.h"

namespace roundel {

/// An operation that every member has announced, or has joined instead.
struct Match {
  /// By member. They view `storage`, or else the messages of the round that made the match.
  std::vector<Announcement> members;
  std::vector<std::string> storage{};
  /// Null if this rank has joined.
  Operation* own = nullptr;

  [[nodiscard]] const Announcement& first_present() const {
    return *std::ranges::find_if(members, &Announcement::present);
  }
};

/// Operations pair up only if they have the same kind, and but for joins the same name.
char pairing_kind(Collective collective, bool is_join);

/// Pairs up the announcements of one process set. All members feed it the same rounds, so all get
/// the same matches in the same order, with no coordinator.
///
/// The n-th announcement of a name by one member pairs with the n-th by each other. That covers
/// operations without a name too. Barriers and joins pair only with their own kind.
class Matcher {
 public:
  Matcher(std::size_t members, std::size_t self)
      : self_(self), round_(members), joined_(members, false) {}

  /// `messages` holds one from each member; `own`, the operations that this rank's announces.
  /// Appends what has become ready to `ready`.
  void add_round(std::span<const std::string> messages, std::span<Operation* const> own,
                 std::vector<Match>& ready);

  /// True if no announcement is waiting for its counterparts.
  [[nodiscard]] bool idle() const { return waiting_.empty(); }
  [[nodiscard]] bool has_joined(std::size_t member) const { return joined_[member]; }

 private:
  struct Entry {
    std::string key;
    Match match;
  };
  using Position = std::list<Entry>::iterator;

  [[nodiscard]] bool all_in_step() const;
  void add(std::size_t member, const Announcement& announcement, Operation* own,
           std::vector<Match>& ready);
  [[nodiscard]] bool is_missing(const Match& match, std::size_t member) const;
  /// Moves the entry to `ready` if nobody is missing.
  bool release(Position entry, std::vector<Match>& ready);

  std::size_t self_;
  std::vector<std::vector<Announcement>> round_;
  std::vector<bool> joined_;
  /// In order of first announcement, which is the same on every member.
  std::list<Entry> waiting_;
  std::unordered_map<std::string, std::deque<Position>> by_key_;
};

}  // namespace roundel
