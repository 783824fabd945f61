#pragma once

// The rows of a table:
//
//   ChunkReader reader(text_of(layout), 1 << 20);
//   for (TextChunk chunk; !chunk.is_last;) {
//     chunk = reader.next(buffer);
//     for (TableRows rows(layout, chunk); rows.next();) use(rows.cells());
//   }

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "data/table/chunks.h"
#include "data/table/layout.h"
#include "data/table/records.h"

namespace roundel::data {

/// What lies below the titles and the header. The layout must outlive it.
TextSource text_of(const TableLayout& layout);

class TableRows {
 public:
  enum class Kind : std::uint8_t {
    kData,
    /// With fewer fields than the table. Its cells are made up with empty ones.
    kShort,
    /// Separators, quotes or spaces alone, as opposed to a blank line.
    kEmpty,
    /// The header again, as at the seam of two files that were joined.
    kHeader,
  };

  /// Both must outlive this.
  TableRows(const TableLayout& layout, const TextChunk& chunk);

  /// Moves to the next row of data. Throws UsageError, with the line, for one of another width.
  bool next();
  /// Moves to the next row of any kind. Throws UsageError for one that is too wide.
  bool next_of_any_kind();

  [[nodiscard]] Kind kind() const { return kind_; }
  /// One for each column, trimmed. Valid until the next move.
  [[nodiscard]] std::span<const std::string_view> cells() const { return cells_; }
  /// With the spaces that it has in the file.
  [[nodiscard]] std::string_view verbatim(std::size_t column) const;
  /// Where the row begins.
  [[nodiscard]] std::size_t line() const { return records_.line(); }
  [[noreturn]] void refuse_width() const;

 private:
  [[nodiscard]] bool is_header() const;

  const TableLayout& layout_;
  Records records_;
  Kind kind_ = Kind::kData;
  std::vector<std::string_view> cells_;
};

}  // namespace roundel::data
