#pragma once

// `roundel keep`, which the launcher of an elastic job runs on each host, over ssh unless it is its
// own. It outlasts the job's runs. It makes the job folder, passes marks in and news out, and
// removes the folder at the launcher's farewell. If its input ends without one, only the connection
// may have gone, so it gives the launcher time to send a successor.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "os/words.h"
#include "state/commit_file.h"

namespace roundel::launch::elastic {

/// The launcher's last line.
inline constexpr std::string_view kFarewell = "farewell\n";

/// Each of its other lines.
struct Question {
  std::uint64_t serial = 0;
  std::uint64_t run = 0;
  bool wants_resize = false;

  [[nodiscard]] std::string line() const;
};

/// The line that it gets back.
struct Answer {
  std::uint64_t serial = 0;
  state::CommitId newest;
  bool handed_over = false;
  bool refused = false;

  [[nodiscard]] std::string line() const;
  /// Nothing for any other line, such as a login script prints.
  static std::optional<Answer> parse(std::string_view line);
};

/// Beside the keeper itself, a pair of these copies commits: one prints them, the other reads that.
enum class KeeperRole : std::uint8_t { kKeep, kSend, kReceive };

Words keeper_command(KeeperRole role, const std::string& job);
/// Takes the arguments after the subcommand, and returns the status to exit with.
int run_keeper(std::span<const std::string> arguments);

}  // namespace roundel::launch::elastic
