#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace roundel::launch {

/// Turns the bytes of one stream into whole, prefixed lines. A line ends with \n, \r or \r\n and
/// keeps its ending; every other byte passes unchanged.
class LinePrefixer {
 public:
  static constexpr std::size_t kMaxLineBytes = std::size_t{1} << 20U;

  /// A line longer than `max_line_bytes` comes out as several.
  explicit LinePrefixer(std::size_t max_line_bytes = kMaxLineBytes)
      : max_line_bytes_(max_line_bytes) {}

  /// Returns the lines that `bytes` complete.
  std::string feed(std::string_view bytes, std::string_view prefix);
  /// At the end of the stream: returns what was held back, ended by a newline.
  std::string finish(std::string_view prefix);

 private:
  void emit(std::string& lines, std::string_view prefix, std::string_view ending);

  std::size_t max_line_bytes_;
  std::string line_;
  char previous_ = '\n';
  // A \r at the end of the input is passed on at once, for progress bars, unless the line before
  // ended with \r\n: then it is held, so that no other rank's line comes between it and its \n.
  bool expects_crlf_ = false;
  bool holds_return_ = false;
};

}  // namespace roundel::launch
