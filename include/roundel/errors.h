#pragma once

#include <stdexcept>
#include <string>

#include "roundel/export.h"

namespace roundel {

/// The base of every error that Roundel throws. Subclasses say what the caller can do about it.
class ROUNDEL_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// This rank's arguments or settings are wrong. Fix the call; the job stays usable.
class ROUNDEL_API UsageError : public Error {
 public:
  using Error::Error;
};

/// The process-wide runtime was asked for before `init()` or after `shutdown()`.
class ROUNDEL_API NotInitializedError : public Error {
 public:
  using Error::Error;
};

/// The ranks' calls do not fit together. Every member gets it; the job stays usable.
class ROUNDEL_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank died, froze, shut down or never arrived, or is deadlocked with this one. Groups that
/// contain it cannot be used again.
class ROUNDEL_API PeerLostError : public Error {
 public:
  PeerLostError(int rank, const std::string& message) : Error(message), rank_(rank) {}

  /// The lost rank, numbered within the whole job.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  int rank_;
};

/// This rank's runtime was shut down before the operation could finish.
class ROUNDEL_API ShutdownError : public Error {
 public:
  using Error::Error;
};

}  // namespace roundel
