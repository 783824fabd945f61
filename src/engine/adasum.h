#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/task.h"
#include "transport/transport.h"

namespace roundel {

/// Adasum over any channel, in memory that does not grow with the tensor.
///
/// Adasum merges two vectors into (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b, up a binary tree of
/// the members, in which one without a partner moves up unchanged. Every node is thus a weighted
/// sum of the inputs, and its weights follow from the inputs' dot products alone. So one pass over
/// the data finds those, and a second forms the root, with no intermediate vector and one rounding.
class Adasum {
 public:
  Adasum(Channel& channel, std::size_t members, std::size_t self, std::size_t window_bytes);

  Task reduce(Piece tensor);

 private:
  /// Brings this member's share of a window from every member into `shares_`.
  Task collect_shares(Piece window);
  /// Combines `shares_`, and brings every member's result into the window's output.
  Task spread_results(Piece window, std::span<const double> weights);
  [[nodiscard]] Piece share_of(const Piece& window, std::size_t member) const;

  Channel& channel_;
  std::size_t members_;
  std::size_t self_;
  std::size_t share_bytes_;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> shares_;
  std::vector<Payload> outgoing_;
  std::vector<Payload> incoming_;
};

}  // namespace roundel
