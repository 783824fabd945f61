#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace roundel {

/// A table that all ranks of a job can reach, such as PyTorch's store. Through it, ranks that no
/// known launcher has started find each other; see `Config::store`.
///
/// Only the thread that starts a runtime uses it, and only until that has started. It may hold the
/// keys of earlier jobs, but two jobs must not start through it at once. Any call may throw.
///
/// A rank of such a job on several hosts must shut down before it exits.
class Store {
 public:
  virtual ~Store() = default;

  /// Values are arbitrary bytes.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Does not wait for the key to be set.
  virtual std::optional<std::string> get(const std::string& key) = 0;

  /// The name or address of the host that serves it, if any does. Ranks on different hosts then
  /// talk over the network that leads there.
  [[nodiscard]] virtual std::string host() const { return {}; }
  /// How long to wait for the other ranks, unless ROUNDEL_START_TIMEOUT is set.
  [[nodiscard]] virtual std::optional<std::chrono::milliseconds> timeout() const { return {}; }
};

}  // namespace roundel
