#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::data {

/// Maps texts to values other than 0, by linear probing. A text of up to eight bytes lies in its
/// slot, so that finding it misses the cache once.
class TextTable {
 public:
  /// It grows beyond its capacity.
  explicit TextTable(std::size_t capacity = 0);

  /// Adds to the text's value, which starts at 0 and stops at the largest. `amount` is not 0.
  void add(std::string_view text, std::uint32_t amount);
  /// An absent text gives 0.
  [[nodiscard]] std::uint32_t look_up(std::string_view text) const;

  /// Calls `visit(text, value)` in no particular order. The texts are valid until the next `add`.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (const Slot& slot : slots_) {
      if (slot.value != 0) visit(text_of(slot), slot.value);
    }
  }

 private:
  struct Slot {
    /// A short text. Of a longer one, its offset in `long_texts_`, above some bits of its hash.
    std::uint64_t head = 0;
    /// 0 in an empty slot.
    std::uint32_t value = 0;
    std::uint32_t length = 0;
  };
  struct Place {
    std::size_t slot;
    /// Without the offset.
    std::uint64_t head;
  };

  [[nodiscard]] std::string_view text_of(const Slot& slot) const;
  /// The text's slot, or the empty one where it belongs.
  [[nodiscard]] Place find(std::string_view text) const;
  void grow();

  std::vector<Slot> slots_;
  std::string long_texts_;
  std::size_t size_ = 0;
};

}  // namespace roundel::data
