#pragma once

// What a rank tells the launcher that watches it: one datagram for each report, to the socket in
// the abstract namespace that ROUNDEL_REPORT_SOCKET names.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace roundel {

struct Report {
  static constexpr std::size_t kMaxBytes = 2048;
  /// A rank that outlives the loss of a peer by this long has coped with it.
  static constexpr std::chrono::seconds kRecoveryTime{30};

  enum class Kind : std::uint8_t {
    /// The sender is failing by itself, for the reason in `text`.
    kFailed,
    /// An operation failed because `peer` has gone, so the sender's exit may be a consequence.
    kLostPeer,
    /// `peer` is frozen or cut off, and will not exit by itself.
    kSilentPeer,
    /// The seconds from the sender's `init` to its `shutdown`.
    kSummary,
    /// The sender has entered an `init` that needs all the launcher's ranks.
    kStarting,
    /// It has left that `init`, with success or not.
    kStarted,
    /// As kLostPeer, where `peer` had left without a failure.
    kEndedPeer,
  };

  Kind kind = Kind::kFailed;
  /// Numbered as the launcher numbers its ranks.
  int rank = 0;
  int peer = -1;
  double computing = 0;
  double waiting = 0;
  double transferring = 0;
  /// Any bytes. What does not fit is cut off.
  std::string text{};
};

std::string encode(const Report& report);
/// Nothing if the datagram is not a report of this version.
std::optional<Report> decode_report(std::string_view datagram);

/// Waits briefly at most, and says nothing if nobody listens or `socket` is empty.
void send_report(const std::string& socket, const Report& report);

}  // namespace roundel
