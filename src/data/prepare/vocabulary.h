#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace roundel::data {

/// Maps 32-bit keys to values other than 0, by linear probing.
class KeyTable {
 public:
  struct Slot {
    std::uint32_t key = 0;
    /// 0 in an empty slot.
    std::uint32_t value = 0;
  };

  explicit KeyTable(std::size_t capacity = 0);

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
  void count(std::span<const std::uint32_t> keys) { keys_.count(keys); }
  void count(std::string_view text);

  /// Numbers the values that were counted `threshold` times, and writes them to `file`, one on each
  /// line. Returns the cardinality.
  std::int64_t freeze(std::uint64_t threshold, const std::filesystem::path& file);

  void look_up(std::span<const std::uint32_t> keys, std::span<std::int32_t> ids) const {
    keys_.look_up(keys, ids);
  }
  [[nodiscard]] std::int32_t look_up(std::string_view text) const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  // Values are counts at first, and ids once frozen.
  KeyTable keys_;
  std::unordered_map<std::string, std::uint64_t, Hash, std::equal_to<>> texts_;
};

/// Where a feature's vocabulary lies in a data set.
std::string vocabulary_file(std::size_t feature);

}  // namespace roundel::data
