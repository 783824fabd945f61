#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>

namespace roundel::launch::elastic {

using Clock = std::chrono::steady_clock;

inline constexpr int kMaxRanks = 1 << 16;

/// How long a host stays on the blacklist, in seconds.
struct Cooldown {
  int least = 1;
  int most = 1;
};

struct Options {
  std::optional<int> min_ranks;
  std::optional<int> max_ranks;
  /// A file, or a command for the shell.
  std::string discovery_script;
  std::optional<int> slots_per_host;
  /// The longest wait for hosts.
  std::optional<std::chrono::milliseconds> timeout;
  /// The most restarts of any kind.
  std::optional<int> reset_limit;
  std::optional<Cooldown> cooldown;
  /// The most restarts after a failure.
  std::optional<int> max_restarts;
  std::filesystem::path state_folder;

  /// Whether the hosts and the number of ranks may change.
  [[nodiscard]] bool resizes() const { return min_ranks || max_ranks || !discovery_script.empty(); }
  [[nodiscard]] bool restarts() const {
    return resizes() || reset_limit || max_restarts || !state_folder.empty();
  }
};

}  // namespace roundel::launch::elastic
