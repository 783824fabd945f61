#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/encoding/cell_encoding.h"
#include "data/prepare/column_writer.h"
#include "data/prepare/spool.h"
#include "data/table/layout.h"

namespace roundel::data {

/// A column of one of the files.
struct CsvColumn {
  std::size_t file = 0;
  std::size_t index = 0;
  /// If set, only the rows that it marks.
  const std::vector<bool>* rows = nullptr;
};

/// CSV files, parsed and ready to be read by column, by any number of threads.
class CsvTables {
 public:
  /// Refuses a file without rows.
  CsvTables(const Workspace& workspace, std::vector<TableLayout> layouts);

  [[nodiscard]] const TableLayout& layout(std::size_t file) const { return layouts_[file]; }
  [[nodiscard]] std::size_t rows(std::size_t file) const { return spool_.rows(file); }

  /// Calls `visit(row, cell)` on every row. A BadCell from it is refused with the file and line.
  template <typename Visit>
  void for_each(CsvColumn column, Visit visit) const {
    scan(column, [&](std::size_t row, Cells cells) { visit_chosen(column, row, cells, visit); });
  }

  /// Writes `convert(cell)` of every row, and finishes the file. It gives an `int32_t` for an id or
  /// a label, or a `float` for a numerical value, and may throw BadCell.
  template <typename Convert>
  void write(CsvColumn column, ColumnWriter writer, Convert convert) const {
    using Value = std::invoke_result_t<Convert, std::string_view>;
    std::vector<Value> values;
    scan(column, [&](std::size_t row, Cells cells) {
      values.clear();
      visit_chosen(column, row, cells,
                   [&](std::size_t, std::string_view cell) { values.push_back(convert(cell)); });
      if (values.empty()) return;
      if constexpr (std::is_same_v<Value, float>) {
        writer.append_numerical(values);
      } else {
        writer.append_ids(values);
      }
    });
    writer.finish();
  }

  /// Calls `visit(row, line)` on every row.
  void for_each_line(std::size_t file,
                     const std::function<void(std::size_t, std::uint64_t)>& visit) const;
  /// The file and line of a row, for messages.
  [[nodiscard]] std::string locate(std::size_t file, std::size_t row) const;

 private:
  using Cells = std::span<const std::string_view>;
  /// Calls `visit(first_row, cells)` on successive runs of rows, chosen or not.
  void scan(CsvColumn column, const std::function<void(std::size_t, Cells)>& visit) const;

  template <typename Visit>
  void visit_chosen(CsvColumn column, std::size_t row, Cells cells, const Visit& visit) const {
    try {
      for (const std::string_view cell : cells) {
        if (column.rows == nullptr || (*column.rows)[row]) visit(row, cell);
        ++row;
      }
    } catch (const BadCell& bad) {
      throw UsageError(locate(column.file, row) + ": " + bad.what());
    }
  }

  std::vector<TableLayout> layouts_;
  Spool spool_;
};

/// Writes files of one half-precision value for each row side by side into one.
void interleave(const std::vector<std::filesystem::path>& columns, std::size_t rows,
                ColumnWriter writer);

}  // namespace roundel::data
