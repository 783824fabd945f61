#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "core/file_descriptor.h"

namespace roundel::recommender {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// What the user sees. On ranks other than 0 it is silent.
class Console {
 public:
  /// The progress bar goes to `terminal`, or else to standard error if that is one.
  Console(int rank, const std::optional<std::string>& terminal);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { erase_bar(); }

  /// To standard output.
  void print(std::string_view line);
  /// To standard error, for what the user may not expect.
  void note(std::string_view line);
  /// Redraws the bar a few times a second. `seconds_each` is the time that one item takes.
  void show_progress(std::string_view label, std::size_t done, std::size_t total,
                     double seconds_each);
  void erase_bar();

 private:
  void write_line(int descriptor, std::string_view line);

  bool speaks_;
  FileDescriptor terminal_;
  bool bar_shown_ = false;
  Clock::time_point next_drawing_;
};

}  // namespace roundel::recommender
