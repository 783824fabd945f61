#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace roundel {

/// Who is in a process set, as seen by one of them.
struct Membership {
  /// By member, ascending.
  std::vector<int> ranks;
  std::size_t self = 0;
  /// See `Channel::eager_bytes`.
  std::size_t eager_bytes = 0;

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
  /// `size()` for a rank that is not a member.
  [[nodiscard]] std::size_t member_of(int rank) const {
    return std::ranges::find(ranks, rank) - ranks.begin();
  }
};

}  // namespace roundel
