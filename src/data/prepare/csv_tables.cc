#include "data/prepare/csv_tables.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "data/refuse.h"
#include "data/table/rows.h"
#include "data/values.h"

namespace roundel::data {
namespace {

// A block has a column for each of the file's, and then one with each row's 64-bit line number. A
// cell is a length and its bytes. The length is one byte, or kLong and then four.
constexpr unsigned char kLong = 255;

template <typename Integer>
void append_integer(Integer value, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void append_cell(std::string_view cell, std::string& bytes) {
  bytes += static_cast<char>(std::min<std::size_t>(cell.size(), kLong));
  if (cell.size() >= kLong) append_integer(static_cast<std::uint32_t>(cell.size()), bytes);
  bytes += cell;
}

void parse_rows(const TableLayout& layout, const TextChunk& chunk, Block& block) {
  block.rows = 0;
  block.columns.resize(layout.width + 1);
  for (std::string& column : block.columns) column.clear();
  for (TableRows rows(layout, chunk); rows.next();) {
    for (std::size_t column = 0; column < layout.width; ++column) {
      append_cell(rows.cells()[column], block.columns[column]);
    }
    append_integer<std::uint64_t>(rows.line(), block.columns.back());
    ++block.rows;
  }
}

std::vector<SpoolInput> spool_inputs(const std::vector<TableLayout>& layouts) {
  std::vector<SpoolInput> inputs;
  inputs.reserve(layouts.size());
  for (const TableLayout& layout : layouts) {
    inputs.push_back(
        {.source = text_of(layout),
         .parse = [&](const TextChunk& chunk, Block& block) { parse_rows(layout, chunk, block); }});
  }
  return inputs;
}

}  // namespace

CsvTables::CsvTables(const Workspace& workspace, std::vector<TableLayout> layouts)
    : layouts_(std::move(layouts)), spool_(workspace, spool_inputs(layouts_)) {
  for (std::size_t file = 0; file < layouts_.size(); ++file) {
    if (rows(file) == 0) refuse("{} has no rows of data", quote_path(layouts_[file].path));
  }
}

void CsvTables::scan(CsvColumn column, const std::function<void(std::size_t, Cells)>& visit) const {
  std::vector<std::string_view> cells;
  std::size_t first_row = 0;
  spool_.scan(column.file, column.index, [&](std::size_t count, std::string_view bytes) {
    cells.resize(count);
    for (std::string_view& cell : cells) {
      std::size_t length = static_cast<unsigned char>(bytes[0]);
      const std::size_t begin = length == kLong ? 1 + sizeof(std::uint32_t) : 1;
      if (length == kLong) length = load<std::uint32_t>(&bytes[1]);
      cell = bytes.substr(begin, length);
      bytes.remove_prefix(begin + length);
    }
    visit(first_row, cells);
    first_row += count;
  });
}

void CsvTables::for_each_line(std::size_t file,
                              const std::function<void(std::size_t, std::uint64_t)>& visit) const {
  std::size_t row = 0;
  spool_.scan(file, layouts_[file].width, [&](std::size_t count, std::string_view bytes) {
    for (std::size_t i = 0; i < count; ++i) {
      visit(row++, load<std::uint64_t>(&bytes[i * sizeof(std::uint64_t)]));
    }
  });
}

std::string CsvTables::locate(std::size_t file, std::size_t row) const {
  std::uint64_t line = 0;
  for_each_line(file, [&](std::size_t each, std::uint64_t its_line) {
    if (each == row) line = its_line;
  });
  return fmt::format("{}, line {}", quote_path(layouts_[file].path), line);
}

void interleave(const std::vector<std::filesystem::path>& columns, std::size_t rows,
                ColumnWriter writer) {
  const std::size_t run_rows = std::max<std::size_t>((std::size_t{1} << 20) / columns.size(), 1024);
  std::vector<std::uint16_t> column;
  std::vector<std::uint16_t> joined;
  for (std::size_t first = 0; first < rows; first += run_rows) {
    column.resize(std::min(run_rows, rows - first));
    joined.resize(column.size() * columns.size());
    for (std::size_t i = 0; i < columns.size(); ++i) {
      // Opened for each run, since there may be more columns than a process may keep open.
      InputFile(columns[i]).read_at(first * kHalfBytes, std::as_writable_bytes(std::span(column)));
      for (std::size_t row = 0; row < column.size(); ++row) {
        joined[row * columns.size() + i] = column[row];
      }
    }
    writer.append(std::as_bytes(std::span(joined)));
  }
  writer.finish();
}

}  // namespace roundel::data
