#pragma once

#include <cstddef>
#include <vector>

namespace roundel {

/// Who is in a process set, as seen by one of them.
struct Membership {
  /// By member, ascending.
  std::vector<int> ranks;
  std::size_t self = 0;

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
};

}  // namespace roundel
