#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace roundel {

/// Why a rank leaves the job. Those that need it get this as their PeerLostError.
struct Departure {
  /// What a transport passes on of the reason.
  static constexpr std::size_t kMaxReasonBytes = 2000;

  /// The rank that leaves, or the one on whose account it does.
  int culprit = 0;
  std::string reason;
  /// The culprit is frozen or cut off, so nothing may wait for it, not even the end of MPI.
  bool culprit_is_silent = false;
};

inline constexpr std::string_view kOrdinaryEnd = " has shut down or reached the end of its program";

inline Departure ordinary_departure(int rank, const std::string& name) {
  return {.culprit = rank, .reason = name + std::string(kOrdinaryEnd)};
}

/// Whether the culprit of a departure with this reason left without a failure.
inline bool is_ordinary(std::string_view reason) { return reason.ends_with(kOrdinaryEnd); }

}  // namespace roundel
