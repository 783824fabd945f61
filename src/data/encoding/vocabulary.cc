#include "data/encoding/vocabulary.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "data/feature_spec.h"
#include "data/refuse.h"
#include "os/file.h"

namespace roundel::data {
namespace {

/// How many keys ahead a slot is fetched: large tables miss the cache on most rare values.
constexpr std::size_t kLookAhead = 24;
constexpr std::size_t kReadBytes = std::size_t{1} << 20;

/// Rare values are absent, and in a sparse table their search ends at its first slot. That is worth
/// the memory while the table still fits the cache.
std::size_t sparse_capacity(std::size_t keys) {
  return std::max(keys, std::min<std::size_t>(8 * keys, 32000));
}

std::array<char, 8> spell(std::uint32_t key) {
  std::array<char, 8> digits{};
  for (char& digit : digits) {
    key = std::rotl(key, 4);
    digit = "0123456789abcdef"[key % 16];
  }
  return digits;
}

void append_line(std::string_view value, std::string& lines) {
  for (const char letter : value) {
    if (letter == '\\' || letter == '\n' || letter == '\r') lines += '\\';
    if (letter == '\n') {
      lines += 'n';
    } else {
      lines += letter == '\r' ? 'r' : letter;
    }
  }
  lines += '\n';
}

std::string unescaped(std::string_view line) {
  std::string value;
  for (std::size_t i = 0; i < line.size(); ++i) {
    if (line[i] != '\\' || i + 1 == line.size()) {
      value += line[i];
    } else if (line[++i] == 'n') {
      value += '\n';
    } else {
      value += line[i] == 'r' ? '\r' : line[i];
    }
  }
  return value;
}

template <typename Visit>
void for_each_line(const std::filesystem::path& file, std::size_t lines, Visit visit) {
  const InputFile input(file);
  std::string text;
  for (std::uint64_t offset = 0; offset < input.size(); offset += kReadBytes) {
    const std::size_t rest = text.size();
    text.resize(rest + std::min<std::uint64_t>(kReadBytes, input.size() - offset));
    input.read_at(offset, std::as_writable_bytes(std::span(text).subspan(rest)));
    std::size_t begin = 0;
    for (std::size_t end = text.find('\n', rest); end != std::string::npos && lines > 0; --lines) {
      visit(std::string_view(text).substr(begin, end - begin));
      begin = end + 1;
      end = text.find('\n', begin);
    }
    text.erase(0, begin);
  }
}

std::uint32_t key_or_zero(std::string_view text) {
  return text.size() == kKeyDigits ? parse_key(&text.front()) : 0;
}

}  // namespace

KeyTable::KeyTable(std::size_t capacity)
    : slots_(std::bit_ceil(2 * capacity + 2)), shift_(64 - std::countr_zero(slots_.size())) {}

std::size_t KeyTable::home(std::uint32_t key) const { return (key * 0x9e3779b97f4a7c15) >> shift_; }

std::size_t KeyTable::find(std::uint32_t key) const {
  std::size_t at = home(key);
  while (slots_[at].key != key && slots_[at].value != 0) at = (at + 1) & (slots_.size() - 1);
  return at;
}

void KeyTable::grow() {
  KeyTable larger(slots_.size() - 1);
  for (const Slot& slot : slots_) {
    if (slot.value != 0) larger.insert(slot.key, slot.value);
  }
  *this = std::move(larger);
}

void KeyTable::insert(std::uint32_t key, std::uint32_t value) {
  slots_[find(key)] = {.key = key, .value = value};
  ++size_;
}

void KeyTable::count(std::span<const std::uint32_t> keys) {
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (i + kLookAhead < keys.size()) __builtin_prefetch(&slots_[home(keys[i + kLookAhead])]);
    Slot& slot = slots_[find(keys[i])];
    size_ += slot.value == 0 ? 1 : 0;
    slot.key = keys[i];
    slot.value += slot.value < std::numeric_limits<std::uint32_t>::max() ? 1 : 0;
    if (2 * size_ > slots_.size()) grow();
  }
}

void KeyTable::look_up(std::span<const std::uint32_t> keys, std::span<std::int32_t> values) const {
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (i + kLookAhead < keys.size()) __builtin_prefetch(&slots_[home(keys[i + kLookAhead])]);
    values[i] = static_cast<std::int32_t>(slots_[find(keys[i])].value);
  }
}

Vocabulary Vocabulary::read(const std::filesystem::path& file, const PreparedColumn& column,
                            bool with_keys) {
  column.check_vocabulary(file);
  const auto values = static_cast<std::size_t>(column.vocabulary.values);
  Vocabulary result;
  result.keys_ = KeyTable(with_keys ? sparse_capacity(values) : 0);
  result.texts_ = TextTable(with_keys ? 0 : values);
  std::uint32_t id = 0;
  for_each_line(file, values, [&](std::string_view line) {
    if (const std::uint32_t key = with_keys ? key_or_zero(line) : 0; key != 0) {
      result.keys_.insert(key, ++id);
    } else {
      result.texts_.add(unescaped(line), ++id);
    }
  });
  return result;
}

std::int32_t Vocabulary::look_up_key_or_text(std::string_view text) const {
  const std::uint32_t key = key_or_zero(text);
  if (key == 0) return look_up(text);
  std::int32_t id = 0;
  keys_.look_up({&key, 1}, {&id, 1});
  return id;
}

std::int64_t Vocabulary::freeze(std::uint64_t threshold, const std::filesystem::path& file) {
  // The complement of the count and then the key, so that plain order is the order of the ids.
  std::vector<std::uint64_t> keys;
  for (const KeyTable::Slot& slot : keys_.slots()) {
    if (slot.key == 0 || slot.value < threshold) continue;
    keys.push_back(std::uint64_t{~slot.value} << 32 | slot.key);
  }
  std::ranges::sort(keys);
  keys_ = KeyTable(0);  // Frees the counts first.
  keys_ = KeyTable(sparse_capacity(keys.size()));

  using Rank = std::pair<std::uint64_t, std::string_view>;
  const TextTable counts = std::move(texts_);
  std::vector<Rank> texts;
  counts.for_each([&](std::string_view text, std::uint64_t count) {
    if (count >= threshold) texts.emplace_back(~count, text);
  });
  texts_ = TextTable(texts.size());
  std::ranges::sort(texts);

  const std::size_t values = keys.size() + texts.size();
  if (std::cmp_greater_equal(values, kMaxCardinality)) {
    refuse("a column keeps {} values, more than 32-bit ids can number; raise the threshold",
           values);
  }
  OutputFile output(file);
  std::string lines;
  auto key = keys.begin();
  auto text = texts.begin();
  for (std::uint32_t id = 1; id <= values; ++id) {
    const std::uint64_t packed = key == keys.end() ? 0 : *key;
    const std::array<char, 8> digits = spell(static_cast<std::uint32_t>(packed));
    const Rank rank(~std::uint64_t{0} << 32 | packed >> 32, {digits.data(), digits.size()});
    if (key == keys.end() || (text != texts.end() && *text < rank)) {
      append_line(text->second, lines);
      texts_.add((text++)->second, id);
    } else {
      lines.append(rank.second) += '\n';
      keys_.insert(static_cast<std::uint32_t>(*key++), id);
    }
    if (lines.size() > 65536 || id == values) {
      output.write(lines);
      lines.clear();
    }
  }
  output.sync();
  return static_cast<std::int64_t>(values) + 1;
}

std::vector<std::string> read_values(const Preparation& preparation, std::size_t feature) {
  const PreparedColumn& column =
      preparation.columns[preparation.columns_of(ColumnKind::kCategorical).at(feature)];
  const std::filesystem::path file = preparation.directory / vocabulary_file(feature);
  column.check_vocabulary(file);
  std::vector<std::string> values;
  for_each_line(file, static_cast<std::size_t>(column.vocabulary.values),
                [&](std::string_view line) { values.push_back(unescaped(line)); });
  return values;
}

}  // namespace roundel::data
