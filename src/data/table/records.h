#pragma once

// The records of a table's text. Each is read as RFC 4180 says if that makes it a row of the table,
// and otherwise with `\"` quoting, or with its quotes as plain letters. Since each record is judged
// by itself, the first stray quote may come anywhere in a file.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "data/table/fields.h"
#include "data/table/profile.h"

namespace roundel::data {

struct Dialect {
  char separator = ',';
  /// If the user has said which.
  std::optional<Quoting> quoting{};
  /// Every row has this many fields, and perhaps empty ones after them. 0 while it is not known.
  std::size_t width = 0;
  /// Whether the first rows show that a program wrote the file, and quoted what needed it.
  bool uses_quotes = false;
  std::vector<ColumnProfile> profiles{};
};

class Records {
 public:
  /// `path` and `first_line` are for messages. The arguments must outlive this.
  Records(std::string_view text, const Dialect& dialect, const std::filesystem::path& path,
          std::size_t first_line = 1);

  /// Moves to the next record, which may be blank or of the wrong width. Throws UsageError for
  /// quotes that no reading makes sense of, or more than one does.
  bool next();

  /// Valid until the next call.
  [[nodiscard]] const Fields& fields() const { return fields_; }
  /// Where the record begins.
  [[nodiscard]] std::size_t line() const { return line_; }
  /// Whether the text ended without a line break.
  [[nodiscard]] bool is_unterminated() const { return at_ > text_.size(); }

 private:
  std::string_view text_;
  const Dialect& dialect_;
  const std::filesystem::path& path_;
  Fields fields_;
  std::size_t at_ = 0;
  std::size_t line_ = 0;
  std::size_t next_line_;
};

/// How much of a text that starts with a record is whole records.
std::size_t cut_at_last_record(std::string_view text, const Dialect& dialect);

}  // namespace roundel::data
