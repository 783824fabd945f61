#include "data/table/row_format.h"

#include <algorithm>
#include <array>
#include <iterator>

#include <fmt/core.h>

#include "core/text.h"

namespace roundel::data {
namespace {

constexpr std::string_view kScore = "score";

// What a byte may call for. Most cells have none of these, and are copied.
enum Trait : std::uint8_t {
  kNeedsQuotes = 1,
  /// A spreadsheet that is set to another separator starts a cell after it.
  kOtherSeparator = 2,
  /// The first byte of a surrogate, and of some letters.
  kMaybeSurrogate = 4,
  kMaybeEscapedInJson = 8,
};

constexpr unsigned kMattersInCsv = kNeedsQuotes | kOtherSeparator | kMaybeSurrogate;

constexpr std::array<std::uint8_t, 256> kTraits = [] {
  std::array<std::uint8_t, 256> traits{};
  const auto mark = [&](std::string_view bytes, Trait trait) {
    for (const char byte : bytes) traits[static_cast<unsigned char>(byte)] |= trait;
  };
  std::fill_n(traits.begin(), ' ', kMaybeEscapedInJson);
  mark("\"\\\xc2\xe2\xed", kMaybeEscapedInJson);
  mark(",\"\n", kNeedsQuotes);
  mark(";\t\r", kOtherSeparator);
  mark("\xed", kMaybeSurrogate);
  return traits;
}();

unsigned traits_of(std::string_view cell) {
  unsigned traits = 0;
  for (const char byte : cell) traits |= kTraits[static_cast<unsigned char>(byte)];
  return traits;
}

struct Character {
  char32_t code = 0;
  std::size_t length = 1;
};

Character first_of(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const std::size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  if (lead < 0xc0 || text.size() < length) return {.code = lead};
  char32_t code = lead & (0x7fU >> length);
  for (const char byte : text.substr(1, length - 1)) code = (code << 6) | (byte & 0x3f);
  return {.code = code, .length = length};
}

bool is_surrogate(char32_t code) { return code >= 0xd800 && code < 0xe000; }

bool is_line_break_or_tab(char32_t code) { return code == '\t' || code == '\r' || code == '\n'; }

/// Unicode's white space, and what has no width.
bool is_blank(char32_t code) {
  constexpr std::u32string_view kOthers = U"\x85\xa0\x1680\x2028\x2029\x202f\x205f\x3000\xfeff";
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
  return (code >= 0x2000 && code <= 0x200b) || kOthers.find(code) != std::u32string_view::npos;
}

/// Some spreadsheets take the full-width forms for the plain ones.
bool is_sign(char32_t code) {
  return code == '=' || code == '+' || code == '-' || code == '@' || code == 0xff1d ||
         code == 0xff0b || code == 0xff0d || code == 0xff20;
}

template <typename Skipped>
bool starts_with_sign(std::string_view text, const Skipped& is_skipped) {
  while (!text.empty()) {
    const Character next = first_of(text);
    if (!is_skipped(next.code)) return is_sign(next.code);
    text.remove_prefix(next.length);
  }
  return false;
}

bool is_negative_number(std::string_view cell) {
  const auto are_digits = [](std::string_view part) {
    return !part.empty() && std::ranges::all_of(part, is_digit);
  };
  if (!cell.starts_with('-')) return false;
  const std::size_t point = cell.find('.');
  if (point == std::string_view::npos) return are_digits(cell.substr(1));
  return are_digits(cell.substr(1, point - 1)) && are_digits(cell.substr(point + 1));
}

bool is_formula(std::string_view cell) {
  if (cell.empty() || is_digit(cell.front()) || (cell.front() >= 'A' && cell.front() <= 'z')) {
    return false;
  }
  return cell.starts_with('\t') || cell.starts_with('\r') ||
         (starts_with_sign(cell, is_blank) && !is_negative_number(cell));
}

/// A spreadsheet that is set to another separator honours only the first quotes of a line.
bool is_inner_formula(std::string_view rest) {
  return starts_with_sign(rest, [](char32_t code) {
    return code == '"' || (is_blank(code) && !is_line_break_or_tab(code));
  });
}

void append_escape(char32_t code, std::string& text) {
  fmt::format_to(std::back_inserter(text), "\\u{:04x}", static_cast<std::uint32_t>(code));
}

void append_csv_cell(std::string_view cell, bool always_quoted, std::string& text) {
  const unsigned traits = traits_of(cell) & kMattersInCsv;
  const bool quoted = always_quoted || (traits & kNeedsQuotes) != 0;
  if (quoted) text += '"';
  if (is_formula(cell)) text += '\'';
  if (traits == 0) text += cell;
  while (traits != 0 && !cell.empty()) {
    const auto [code, length] = first_of(cell);
    if (is_surrogate(code)) {
      append_escape(code, text);
    } else {
      text += cell.substr(0, length);
    }
    cell.remove_prefix(length);
    if (code == '"') text += '"';
    if ((code == ';' || is_line_break_or_tab(code)) && is_inner_formula(cell)) text += '\'';
  }
  if (quoted) text += '"';
}

void append_json_string(std::string_view cell, std::string& text) {
  text += '"';
  const bool is_plain = (traits_of(cell) & kMaybeEscapedInJson) == 0;
  if (is_plain) text += cell;
  while (!is_plain && !cell.empty()) {
    const auto [code, length] = first_of(cell);
    // Some readers end a line at these.
    const bool is_line_break = code == 0x85 || code == 0x2028 || code == 0x2029;
    if (const std::size_t at = std::u32string_view(U"\"\\\n\r\t").find(code);
        at != std::u32string_view::npos) {
      text += '\\';
      text += "\"\\nrt"[at];
    } else if (code < ' ' || is_line_break || is_surrogate(code)) {
      append_escape(code, text);
    } else {
      text += cell.substr(0, length);
    }
    cell.remove_prefix(length);
  }
  text += '"';
}

using Nullable = std::optional<std::string_view>;

/// Appends the cells and their commas as they are, if that is their CSV, as for most rows it is.
template <typename Cell>
bool append_plain_csv(std::span<const Cell> cells, std::string& text) {
  const std::size_t start = text.size();
  std::size_t size = start + cells.size();
  for (const Nullable cell : cells) {
    if (is_formula(cell.value_or(""))) return false;
    size += cell.value_or("").size();
  }
  text.resize(size);
  char* next = text.data() + start;
  unsigned traits = 0;
  for (const Nullable cell : cells) {
    for (const char byte : cell.value_or("")) {
      traits |= kTraits[static_cast<unsigned char>(byte)];
      *next++ = byte;
    }
    *next++ = ',';
  }
  if ((traits & kMattersInCsv) == 0) return true;
  text.resize(start);
  return false;
}

}  // namespace

RowFormat::RowFormat(Kind kind, std::span<const std::string> names) : kind_(kind) {
  std::vector<std::string_view> columns(names.begin(), names.end());
  if (kind == Kind::kCsv) {
    begin_row(columns, header_);
    end_row(kScore, header_);
    return;
  }
  columns.push_back(kScore);
  for (const std::string_view name : columns) {
    std::string key = keys_.empty() ? "{" : ", ";
    append_json_string(name, key);
    keys_.push_back(key + ": ");
  }
}

std::size_t RowFormat::overhead() const {
  std::size_t bytes = 0;
  for (const std::string& key : keys_) bytes += key.size();
  return bytes;
}

template <typename Cell>
void RowFormat::append_cells(std::span<const Cell> cells, std::string& text) const {
  if (kind_ == Kind::kJsonLines) {
    for (std::size_t i = 0; i < cells.size(); ++i) {
      text += keys_[i];
      if (const Nullable cell = cells[i]) {
        append_json_string(*cell, text);
      } else {
        text += "null";
      }
    }
    text += keys_.back();
    return;
  }
  if (append_plain_csv(cells, text)) return;
  // Quotes around every cell help readers that guess the separator.
  const bool quoted = std::ranges::any_of(cells, [](const Nullable& cell) {
    return (traits_of(cell.value_or("")) & kOtherSeparator) != 0;
  });
  for (const Nullable cell : cells) {
    append_csv_cell(cell.value_or(""), quoted, text);
    text += ',';
  }
  if (quoted) text += '"';
}

void RowFormat::begin_row(std::span<const std::string_view> cells, std::string& text) const {
  append_cells(cells, text);
}

void RowFormat::begin_row(std::span<const Nullable> cells, std::string& text) const {
  append_cells(cells, text);
}

void RowFormat::end_row(std::string_view score, std::string& text) const {
  if (kind_ == Kind::kJsonLines) {
    text += score.empty() ? "null" : score;
    text += "}\n";
    return;
  }
  const bool quoted = text.ends_with('"');
  text += score;
  text += quoted ? "\"\n" : "\n";
}

}  // namespace roundel::data
