#include "data/table/rows.h"

#include <algorithm>

#include "core/text.h"
#include "data/refuse.h"
#include "data/table/cells.h"
#include "os/file.h"

namespace roundel::data {

TextSource text_of(const TableLayout& layout) {
  return {.path = layout.path,
          .encoding = layout.encoding,
          .cut = [&layout](std::string_view text) { return cut_at_last_record(text, layout); },
          .first_line = layout.first_line};
}

TableRows::TableRows(const TableLayout& layout, const TextChunk& chunk)
    : layout_(layout),
      records_(chunk.text, layout, layout.path, chunk.first_line),
      cells_(layout.width) {}

bool TableRows::next() {
  while (next_of_any_kind()) {
    if (kind_ == Kind::kShort) refuse_width();
    if (kind_ == Kind::kData) return true;
  }
  return false;
}

bool TableRows::next_of_any_kind() {
  while (records_.next()) {
    const Fields& fields = records_.fields();
    const std::vector<std::string_view>& values = fields.values();
    if (values.size() > layout_.width && !fields.fill(layout_.width)) refuse_width();
    for (std::size_t i = 0; i < cells_.size(); ++i) {
      cells_[i] = i < values.size() ? trim(values[i]) : "";
    }
    if (std::ranges::all_of(cells_, &std::string_view::empty)) {
      const bool is_one_cell = layout_.width == 1 && !values[0].empty() && values[0] != "\x1a";
      if (values.size() == 1 && !fields.has_quotes() && !is_one_cell) continue;
      kind_ = Kind::kEmpty;
    } else if (values.size() < layout_.width) {
      kind_ = Kind::kShort;
    } else {
      kind_ = is_header() ? Kind::kHeader : Kind::kData;
    }
    return true;
  }
  return false;
}

std::string_view TableRows::verbatim(std::size_t column) const {
  const std::vector<std::string_view>& values = records_.fields().values();
  if (column >= values.size()) return "";
  return layout_.is_spaced ? cells_[column] : values[column];
}

bool TableRows::is_header() const {
  const std::vector<std::string>& header = layout_.header;
  if (header.empty() || std::ranges::find(header, cells_[0]) == header.end()) return false;
  if (std::ranges::equal(cells_, header)) return true;
  if (!std::is_permutation(cells_.begin(), cells_.end(), header.begin()) ||
      std::ranges::any_of(cells_, is_number)) {
    return false;
  }
  refuse(
      "{}, line {}: the header comes again with its columns in another order; give the files "
      "that were joined here the same order",
      quote_path(layout_.path), line());
}

void TableRows::refuse_width() const {
  const std::size_t found = records_.fields().values().size();
  std::string advice;
  if (found > layout_.width) {
    advice = "; put quotes around a value that holds " + quote({&layout_.separator, 1});
  } else if (records_.is_unterminated()) {
    advice = "; the file is truncated";
  }
  refuse("{}, line {}: expected {} fields, but found {}{}", quote_path(layout_.path), line(),
         layout_.width, found, advice);
}

}  // namespace roundel::data
