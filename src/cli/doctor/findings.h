#pragma once

#include <string>
#include <string_view>

#include "launch/capture.h"
#include "launch/report/outcome.h"

namespace roundel::cli::doctor {

/// Prints each finding as it is made, since the next may take long, and counts the bad ones.
class Findings {
 public:
  static void begin(std::string_view section);

  static void works(std::string_view subject, std::string_view text);
  /// Something that only some users need.
  static void absent(std::string_view subject, std::string_view text);
  /// Jobs will run, but slowly or not all of them.
  void warn(std::string_view subject, std::string_view text, std::string_view remedy);
  void fail(std::string_view subject, std::string_view text, std::string_view remedy);

  /// Prints the last line.
  [[nodiscard]] launch::ExitStatus conclude() const;

 private:
  int warnings_ = 0;
  int failures_ = 0;
};

/// Why a command failed: the last few `lines` of its stderr, or else how it ended.
std::string failure_of(const launch::Captured& answer, int lines = 1);

}  // namespace roundel::cli::doctor
