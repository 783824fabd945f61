#pragma once

// The subcommands of `roundel data`, and what they share. They fail by throwing.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cli/arguments.h"
#include "data/prepare/job.h"

namespace roundel::cli {

void criteo(Arguments arguments);
void csv(Arguments arguments);
void synthetic(Arguments arguments);
void transcode(Arguments arguments);
void transcribe(Arguments arguments);

/// The largest batch that a flag may ask for.
inline constexpr double kMaxBatchSize = 1 << 24;

class DataCommand {
 public:
  DataCommand(std::string_view name, std::string description);

  [[nodiscard]] FlagSet& flags() { return flags_; }
  /// Adds the common flags, and parses. Returns false if it has printed the help.
  [[nodiscard]] bool parse(Arguments arguments);
  /// Refuses a flag that was given although it has no use `when`, as in "without --shuffle".
  void forbid(std::string_view flag, std::string_view when) const;
  [[nodiscard]] data::Job job(const std::filesystem::path& output) const;

 private:
  FlagSet flags_;
  std::optional<std::int64_t> threads_;
};

/// Prints at once. A reader that has gone away does not stop the work.
void print_line(std::string_view line);

}  // namespace roundel::cli
