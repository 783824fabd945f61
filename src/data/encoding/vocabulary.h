#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/encoding/text_table.h"
#include "data/preparation.h"
#include "data/values.h"

namespace roundel::data {

inline constexpr std::size_t kKeyDigits = 8;

/// The key that eight lower-case hexadecimal digits spell, or 0 for any other bytes.
inline std::uint32_t parse_key(const char* text) {
  const auto each_byte = [](std::uint64_t value) { return value * 0x0101010101010101; };
  const auto word = load<std::uint64_t>(text);
  const std::uint64_t letters = (word >> 6) & each_byte(1);
  std::uint64_t nibbles = ((word & each_byte(0x0f)) + 9 * letters) & each_byte(0x0f);
  // They are digits if spelling the result gives them back.
  const std::uint64_t above_nine = ((nibbles + each_byte(6)) >> 4) & each_byte(1);
  if (nibbles + each_byte('0') + above_nine * ('a' - '0' - 10) != word) return 0;
  nibbles = ((nibbles << 4) | (nibbles >> 8)) & 0x00ff00ff00ff00ff;
  nibbles = ((nibbles << 8) | (nibbles >> 16)) & 0x0000ffff0000ffff;
  return static_cast<std::uint32_t>((nibbles << 16) | (nibbles >> 32));
}

/// Maps 32-bit keys to values other than 0, by linear probing.
class KeyTable {
 public:
  struct Slot {
    std::uint32_t key = 0;
    /// 0 in an empty slot.
    std::uint32_t value = 0;
  };

  /// Counting starts with a table that is sparse for a few values, and fits the cache.
  static constexpr std::size_t kCountingCapacity = 2047;

  explicit KeyTable(std::size_t capacity = kCountingCapacity);

  /// Adds 1 to each key's value, which stops at the largest.
  void count(std::span<const std::uint32_t> keys);
  /// Within the capacity.
  void insert(std::uint32_t key, std::uint32_t value);
  /// An absent key gives 0.
  void look_up(std::span<const std::uint32_t> keys, std::span<std::int32_t> values) const;
  [[nodiscard]] const std::vector<Slot>& slots() const { return slots_; }

 private:
  [[nodiscard]] std::size_t home(std::uint32_t key) const;
  [[nodiscard]] std::size_t find(std::uint32_t key) const;
  void grow();

  std::vector<Slot> slots_;
  int shift_;
  std::size_t size_ = 0;
};

/// Counts a column's values, then numbers them from 1 by falling count, and among equals in the
/// order of their bytes. Id 0 is for what is missing, rare or unseen.
///
/// A value of eight lower-case hexadecimal digits may be given as the key that they spell, which is
/// many times faster, provided it is always given so. The key 0 stands for a missing value.
class Vocabulary {
 public:
  /// A frozen one, from a file that it checks. `with_keys` says whether values will be given as
  /// keys.
  static Vocabulary read(const std::filesystem::path& file, const PreparedColumn& column,
                         bool with_keys = false);

  void count(std::span<const std::uint32_t> keys) { keys_.count(keys); }
  void count(std::string_view text) { texts_.add(text, 1); }

  /// Numbers the values that were counted `threshold` times, and writes them to `file`, one on each
  /// line. Returns the cardinality.
  std::int64_t freeze(std::uint64_t threshold, const std::filesystem::path& file);

  void look_up(std::span<const std::uint32_t> keys, std::span<std::int32_t> ids) const {
    keys_.look_up(keys, ids);
  }
  [[nodiscard]] std::int32_t look_up(std::string_view text) const {
    return static_cast<std::int32_t>(texts_.look_up(text));
  }
  /// Makes a key of a text that spells one.
  [[nodiscard]] std::int32_t look_up_key_or_text(std::string_view text) const;
  /// The values that are not keys.
  [[nodiscard]] const TextTable& texts() const { return texts_; }

 private:
  // Values are counts at first, and ids once frozen.
  KeyTable keys_;
  TextTable texts_;
};

/// The values of a categorical feature, checked: that of id n is at n - 1.
std::vector<std::string> read_values(const Preparation& preparation, std::size_t feature);

}  // namespace roundel::data
