#pragma once

// RFC 4180, and what people save instead: spaces around fields, quotes within unquoted ones, any
// separator, and blank rows. With a space for the separator, a run of spaces is one.

#include <cstddef>
#include <deque>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::data {

class CsvRecords {
 public:
  /// `path` and `first_line` are for messages.
  CsvRecords(std::string_view text, char separator, const std::filesystem::path& path,
             std::size_t first_line = 1);

  /// Moves to the next record that is not blank. Throws UsageError for bad quoting.
  bool next();

  /// Unquoted and trimmed; valid until the next call.
  [[nodiscard]] const std::vector<std::string_view>& fields() const { return fields_; }
  /// Where the record begins.
  [[nodiscard]] std::size_t line() const { return line_; }
  /// Whether the text ended without a line break.
  [[nodiscard]] bool is_unterminated() const { return at_ > text_.size(); }

 private:
  void skip_blanks();
  void skip_to_delimiter();
  std::string_view take_field();
  std::string_view take_quoted();

  std::string_view text_;
  char separator_;
  const std::filesystem::path& path_;
  std::size_t at_ = 0;
  std::size_t line_ = 0;
  std::size_t next_line_;
  bool last_is_quoted_ = false;
  std::vector<std::string_view> fields_;
  std::deque<std::string> unescaped_;
};

/// How much of a text that starts with a record is whole records.
std::size_t cut_at_last_record(std::string_view text, char separator);

}  // namespace roundel::data
