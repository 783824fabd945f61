#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "roundel/errors.h"
#include "transport/encoding.h"

namespace roundel {

/// Why a rank leaves the job. This one record is what shared memory, a farewell between hosts and
/// the watchdog's verdict hold, and what the launcher's reports are made from.
struct Departure {
  /// What became of the culprit.
  enum class Cause : std::uint8_t {
    /// It failed, died or is stuck.
    kFailed,
    /// It shut down, or its program ended, without a failure.
    kEnded,
    /// It is frozen or cut off, so nothing may wait for it, not even the end of MPI.
    kSilent,
    /// It has left one process set, and goes on in the job.
    kLeftSet,
  };

  /// What a transport passes on of the reason, and the most that it then takes to encode.
  static constexpr std::size_t kMaxReasonBytes = 2000;
  static constexpr std::size_t kMaxBytes = kMaxReasonBytes + 16;

  /// The rank that leaves, or the one on whose account it does.
  int culprit = 0;
  /// For people only.
  std::string reason;
  Cause cause = Cause::kFailed;

  static Departure ended(int rank, const std::string& name) {
    return {rank, name + " has shut down or reached the end of its program", Cause::kEnded};
  }

  [[nodiscard]] bool is_failure() const {
    return cause == Cause::kFailed || cause == Cause::kSilent;
  }

  [[nodiscard]] std::string encode(std::size_t reason_bytes = kMaxReasonBytes) const {
    std::string message;
    put_number(message, culprit);
    put_text(message, reason.substr(0, reason_bytes));
    put_number(message, cause);
    return message;
  }
  static Departure read(Reader& message) {
    return {message.number<int>(), std::string(message.text()), message.number<Cause>()};
  }
};

/// What a channel throws when it needs a rank that has gone.
class DepartureError : public PeerLostError {
 public:
  explicit DepartureError(const Departure& departure)
      : PeerLostError(departure.culprit, departure.reason), cause_(departure.cause) {}

  [[nodiscard]] Departure departure() const { return {rank(), what(), cause_}; }

 private:
  Departure::Cause cause_;
};

}  // namespace roundel
