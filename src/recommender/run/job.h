#pragma once

// What ranks settle among themselves outside the training step. All of it is collective.

#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/group.h"

namespace roundel::recommender {

/// Ends a rank whose failure has been printed already, perhaps by another rank.
struct Stopped : std::exception {
  explicit Stopped(int exit_status) : status(exit_status) {}
  int status;
};

/// Prints an error, and returns its exit status.
int report_failure(const std::exception& error);

/// Runs `body`, which must not communicate. If it fails anywhere, the first such rank prints why
/// and all throw Stopped, so that a mistake is reported once and not as a lost peer.
void agree(const Group& group, const std::function<void()>& body);

/// Rank 0's text.
std::string broadcast_text(const Group& group, std::string text);

/// Every rank's text.
std::vector<std::string> gather_text(const Group& group, const std::string& text);

/// For each of this rank's keys, the sum of `amount` over the ranks that present that key.
std::vector<double> sum_by_key(const Group& group, const std::vector<std::string>& keys,
                               double amount);

}  // namespace roundel::recommender
