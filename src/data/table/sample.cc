#include "data/table/sample.h"

#include <algorithm>
#include <map>

#include "core/text.h"
#include "data/table/chunks.h"
#include "roundel/errors.h"

namespace roundel::data {
namespace {

constexpr std::size_t kSampleRows = 1000;
constexpr std::size_t kSampleCells = 1'000'000;
constexpr std::size_t kFewestLines = 100;
constexpr std::size_t kFewestBytes = std::size_t{1} << 20;
constexpr std::size_t kEnoughBytes = std::size_t{16} << 20;

}  // namespace

std::size_t SampleRow::filled() const {
  return cells.size() - static_cast<std::size_t>(std::ranges::count(cells, ""));
}

std::size_t SampleRow::reach() const {
  std::size_t count = cells.size();
  while (count > 0 && cells[count - 1].empty()) --count;
  return count;
}

Sample::Sample(std::string_view text, const Dialect& dialect, const std::filesystem::path& path,
               std::size_t first_line)
    : separator(dialect.separator) {
  Records records(text, dialect, path, first_line);
  try {
    for (std::size_t cells = 0; rows.size() < kSampleRows && cells < kSampleCells;) {
      if (!records.next()) break;
      const Fields& fields = records.fields();
      if (fields.fill(0)) continue;
      SampleRow& row = rows.emplace_back(SampleRow{
          .cells = {},
          .line = records.line(),
          .last_line = records.line() + fields.breaks(),
          .has_quotes = fields.has_quotes(),
          .is_spaced = fields.values().size() > 1 && fields.values()[1].starts_with(' ')});
      for (const std::string_view value : fields.values()) row.cells.emplace_back(trim(value));
      cells += row.cells.size();
    }
  } catch (const UsageError& error) {
    failure = error.what();
  }
  std::map<std::size_t, std::size_t> rows_of_width;
  for (const SampleRow& row : rows) ++rows_of_width[row.cells.size()];
  for (const auto& [fields, count] : rows_of_width) {
    if (fields < 2 || count < agreeing) continue;
    width = fields;
    agreeing = count;
  }
  for (const SampleRow& row : rows) filled_width = std::max(filled_width, row.reach());
  filled_width = std::min(filled_width, width);
}

std::vector<ColumnProfile> Sample::profile(std::size_t row, std::size_t columns,
                                           std::span<const std::string> header) const {
  std::vector<ColumnProfile> profiles(columns);
  for (const SampleRow& other : std::span(rows).subspan(row)) {
    if (std::ranges::equal(other.cells, header)) continue;
    for (std::size_t i = 0; i < columns; ++i) profiles[i].add(other.cell(i));
  }
  return profiles;
}

std::string read_top(const std::filesystem::path& path, const Encoding& encoding) {
  ChunkReader reader({.path = path, .encoding = encoding}, kFewestBytes);
  std::string buffer;
  std::string text;
  while (true) {
    const TextChunk chunk = reader.next(buffer);
    text += chunk.text;
    const bool has_enough_lines = chunk.first_line + chunk.lines > kFewestLines;
    if (chunk.is_last || has_enough_lines || text.size() >= kEnoughBytes) return text;
  }
}

}  // namespace roundel::data
