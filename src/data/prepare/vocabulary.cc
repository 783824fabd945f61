#include "data/prepare/vocabulary.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "data/feature_spec.h"
#include "data/file.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

/// How many keys ahead a slot is fetched: large tables miss the cache on most rare values.
constexpr std::size_t kLookAhead = 24;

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

}  // namespace

KeyTable::KeyTable(std::size_t capacity)
    : slots_(std::bit_ceil(std::max<std::size_t>(2 * capacity + 2, 4096))),
      shift_(64 - std::countr_zero(slots_.size())) {}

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

void Vocabulary::count(std::string_view text) {
  const auto found = texts_.find(text);
  if (found == texts_.end()) {
    texts_.emplace(text, 1);
  } else {
    ++found->second;
  }
}

std::int32_t Vocabulary::look_up(std::string_view text) const {
  const auto found = texts_.find(text);
  return found == texts_.end() ? 0 : static_cast<std::int32_t>(found->second);
}

std::int64_t Vocabulary::freeze(std::uint64_t threshold, const std::filesystem::path& file) {
  // The complement of the count and then the key, so that plain order is the order of the ids.
  std::vector<std::uint64_t> keys;
  for (const KeyTable::Slot& slot : keys_.slots()) {
    if (slot.key == 0 || slot.value < threshold) continue;
    keys.push_back(std::uint64_t{~slot.value} << 32 | slot.key);
  }
  std::ranges::sort(keys);
  keys_ = KeyTable();  // Frees the counts first.
  // Rare values are absent, and in a sparse table their search ends at its first slot. That is
  // worth the memory while the table still fits the cache.
  keys_ = KeyTable(std::max(keys.size(), std::min<std::size_t>(8 * keys.size(), 32000)));

  using Rank = std::pair<std::uint64_t, std::string_view>;
  std::erase_if(texts_, [&](const auto& entry) { return entry.second < threshold; });
  std::vector<std::pair<Rank, std::uint64_t*>> texts;
  texts.reserve(texts_.size());
  for (auto& [text, value] : texts_) texts.emplace_back(Rank(~value, text), &value);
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
    if (key == keys.end() || (text != texts.end() && text->first < rank)) {
      append_line(text->first.second, lines);
      *(text++)->second = id;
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

std::string vocabulary_file(std::size_t feature) {
  return fmt::format("vocabularies/cat_{}.txt", feature);
}

}  // namespace roundel::data
