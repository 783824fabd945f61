#include "data/prepare/criteo_lines.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "core/text.h"
#include "data/encoding/cell_encoding.h"
#include "data/real.h"
#include "data/refuse.h"
#include "data/values.h"

namespace roundel::data {
namespace {

/// ln(x + 3) of the small integers that most values are.
const std::array<float, 4096>& small_logarithms() {
  static const auto table = [] {
    std::array<float, 4096> values{};
    for (std::size_t x = 0; x < values.size(); ++x) {
      values[x] = CriteoScale()(static_cast<double>(x));
    }
    return values;
  }();
  return table;
}

/// Each kind of field has a quick way for what Criteo writes, and a careful one for all else.
class LineParser {
 public:
  LineParser(const std::filesystem::path& path, CriteoScale scale, const TextChunk& chunk,
             Block& block)
      : path_(path), scale_(scale), chunk_(chunk), block_(block), number_(chunk.first_line) {
    // A line has a tab or a newline for each field, so blank lines reserve nothing.
    const std::size_t rows = std::min(chunk.lines, chunk.text.size() / kCriteoFields + 1);
    block.rows = 0;
    block.columns.resize(kCriteoOutOfRangeColumn + 1);
    for (std::size_t i = 0; i < kCriteoCategorical; ++i) {
      block.columns[i].resize(rows * sizeof(std::uint32_t));
      keys_[i] = block.columns[i].data();
    }
    block.columns[kCriteoLabelColumn].clear();
    numerical_.reserve(rows * kCriteoNumerical);
  }

  void run() {
    for (std::string_view rest = chunk_.text; !rest.empty(); ++number_) {
      const std::size_t end = rest.find('\n');
      line_ = rest.substr(0, end);
      is_unterminated_ = end == std::string_view::npos;
      rest.remove_prefix(is_unterminated_ ? rest.size() : end + 1);
      if (line_.ends_with('\r')) line_.remove_suffix(1);
      if (!line_.empty() && (is_digit(line_[0]) || !trim(line_).empty())) parse_line();
    }
    for (std::size_t i = 0; i < kCriteoCategorical; ++i) {
      block_.columns[i].resize(block_.rows * sizeof(std::uint32_t));
      block_.columns[i] += texts_[i];
    }
    std::string& halves = block_.columns[kCriteoNumericalColumn];
    halves.resize(numerical_.size() * kHalfBytes);
    encode_numerical(numerical_, std::as_writable_bytes(std::span(halves)).data());
    block_.columns[kCriteoOutOfRangeColumn].assign(reinterpret_cast<const char*>(&out_of_range_),
                                                   sizeof(out_of_range_));
  }

 private:
  [[noreturn]] void fail(std::string_view cause) const {
    const auto fields = static_cast<std::size_t>(std::ranges::count(line_, '\t')) + 1;
    const std::string place = fmt::format("{}, line {}", quote_path(path_), number_);
    if (fields == kCriteoFields) refuse("{}: {}", place, cause);
    refuse("{}: expected {} fields separated by tabs, but found {}{}", place, kCriteoFields, fields,
           is_unterminated_ && fields < kCriteoFields ? "; the file is truncated" : "");
  }

  /// Leaves `at` after the field's tab, which for the last field is one beyond the line.
  std::string_view take_field(std::size_t& at) const {
    if (at > line_.size()) fail("a field is missing");
    const std::size_t end = std::min(line_.find('\t', at), line_.size());
    const std::size_t begin = std::exchange(at, end + 1);
    const std::string_view field = trim(line_.substr(begin, end - begin));
    const bool is_quoted = field.size() >= 2 && field.starts_with('"') && field.ends_with('"');
    return is_quoted ? field.substr(1, field.size() - 2) : field;
  }

  void parse_line() {
    const std::string_view line = line_;
    std::size_t at = 0;
    block_.columns[kCriteoLabelColumn] += parse_label(at);
    for (std::size_t column = 1; column <= kCriteoNumerical; ++column) {
      numerical_.push_back(parse_numerical(column, at));
    }
    const std::size_t offset = block_.rows * sizeof(std::uint32_t);
    for (std::size_t feature = 0; feature < kCriteoCategorical; ++feature) {
      const std::size_t end = at + kKeyDigits;
      std::uint32_t key = 0;
      if (end == line.size() || (end < line.size() && line[end] == '\t'))
        key = parse_key(&line[at]);
      if (key != 0) {
        at = end + 1;
      } else if (at < line.size() && line[at] == '\t') {
        ++at;
      } else {
        key = parse_unusual_value(feature, at);
      }
      std::memcpy(keys_[feature] + offset, &key, sizeof(key));
    }
    if (at < line.size() && !trim(line.substr(at)).empty()) fail("there are too many fields");
    ++block_.rows;
  }

  char parse_label(std::size_t& at) const {
    if (line_.starts_with("0\t") || line_.starts_with("1\t")) {
      at = 2;
      return static_cast<char>(line_[0] - '0');
    }
    const std::string_view field = take_field(at);
    const double value = parse_real(field).value_or(-1);
    if (value != 0 && value != 1) {
      fail(fmt::format("the label must be 0 or 1, but is {}{}", excerpt(field),
                       number_ == 1 && value < 0 ? "; if this is a header, remove it" : ""));
    }
    return static_cast<char>(value);
  }

  float parse_numerical(std::size_t column, std::size_t& at) {
    const std::string_view line = line_;
    const std::size_t limit = std::min(line.size(), at + 15);
    std::size_t end = at;
    std::size_t value = 0;
    for (; end < limit && is_digit(line[end]); ++end) {
      value = 10 * value + static_cast<std::size_t>(line[end] - '0');
    }
    if (end >= line.size() || line[end] != '\t') return parse_unusual_number(column, at);
    const bool is_missing = end == at;
    at = end + 1;
    if (scale_.logarithm && value < logarithms_.size()) {
      return is_missing ? scale_.missing : logarithms_[value];
    }
    return is_missing ? scale_.missing : transform(static_cast<double>(value));
  }

  float parse_unusual_number(std::size_t column, std::size_t& at) {
    try {
      const std::optional<double> value = read_criteo_integer(take_field(at), column);
      return value ? transform(*value) : scale_.missing;
    } catch (const BadCell& bad) {
      fail(bad.what());
    }
  }

  float transform(double x) {
    out_of_range_ += scale_.is_in_range(x) ? 0 : 1;
    return scale_(x);
  }

  std::uint32_t parse_unusual_value(std::size_t feature, std::size_t& at) {
    const std::string_view field = take_field(at);
    if (field.empty()) return 0;
    if (const std::uint32_t key = field.size() == kKeyDigits ? parse_key(&field.front()) : 0;
        key != 0) {
      return key;
    }
    if (is_unterminated_ && at > line_.size() && field.size() < kKeyDigits && only_keys_so_far()) {
      fail(fmt::format("the file is truncated within its last value, {}", excerpt(field)));
    }
    const std::array header{static_cast<std::uint32_t>(block_.rows),
                            static_cast<std::uint32_t>(field.size())};
    texts_[feature].append(reinterpret_cast<const char*>(header.data()), sizeof(header)) += field;
    return 0;
  }

  [[nodiscard]] bool only_keys_so_far() const {
    return std::ranges::all_of(texts_, &std::string::empty);
  }

  const std::filesystem::path& path_;
  CriteoScale scale_;
  const TextChunk& chunk_;
  Block& block_;
  const std::array<float, 4096>& logarithms_ = small_logarithms();

  std::string_view line_;
  std::size_t number_;
  bool is_unterminated_ = false;

  std::array<char*, kCriteoCategorical> keys_{};
  /// For each value that is no key: its row, its length and its bytes.
  std::array<std::string, kCriteoCategorical> texts_;
  std::vector<float> numerical_;
  std::uint64_t out_of_range_ = 0;
};

}  // namespace

bool is_unlabelled(const TextSource& source) {
  std::string buffer;
  std::size_t lines = 0;
  for (std::string_view rest = ChunkReader(source, 65536).next(buffer).text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (trim(line).empty()) continue;
    if (std::ranges::count(line, '\t') + 1 != std::ptrdiff_t{kCriteoFields - 1}) return false;
    ++lines;
  }
  return lines > 0;
}

void parse_criteo_lines(const std::filesystem::path& path, CriteoScale scale,
                        const TextChunk& chunk, Block& block) {
  LineParser(path, scale, chunk, block).run();
}

void CriteoValues::decode(std::size_t rows, std::string_view bytes) {
  keys.resize(rows);
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(keys.data()), rows * sizeof(keys[0])));
  texts.clear();
  while (!bytes.empty()) {
    const auto [row, length] = load<std::array<std::uint32_t, 2>>(&bytes.front());
    texts.push_back({.row = row, .value = bytes.substr(8, length)});
    bytes.remove_prefix(8 + length);
  }
}

}  // namespace roundel::data
