#include "data/encoding/text_table.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "embedding/random.h"

namespace roundel::data {
namespace {

constexpr std::size_t kShortBytes = sizeof(std::uint64_t);
constexpr int kHashBits = 20;
constexpr std::uint64_t kHashMask = (std::uint64_t{1} << kHashBits) - 1;

}  // namespace

TextTable::TextTable(std::size_t capacity) : slots_(std::bit_ceil(2 * capacity + 2)) {}

std::string_view TextTable::text_of(const Slot& slot) const {
  if (slot.length <= kShortBytes) return {reinterpret_cast<const char*>(&slot.head), slot.length};
  return {&long_texts_[slot.head >> kHashBits], slot.length};
}

TextTable::Place TextTable::find(std::string_view text) const {
  const bool is_short = text.size() <= kShortBytes;
  std::uint64_t head = 0;
  for (std::size_t i = 0; is_short && i < text.size(); ++i) {
    head |= std::uint64_t{static_cast<unsigned char>(text[i])} << (8 * i);
  }
  const std::uint64_t hash =
      is_short ? embedding::random_bits(head, 0) : std::hash<std::string_view>()(text);
  if (!is_short) head = hash >> (64 - kHashBits);
  const std::size_t mask = slots_.size() - 1;
  std::size_t at = hash & mask;
  for (; slots_[at].value != 0; at = (at + 1) & mask) {
    const Slot& slot = slots_[at];
    if (slot.length != text.size()) continue;
    if (is_short ? slot.head == head : (slot.head & kHashMask) == head && text_of(slot) == text) {
      break;
    }
  }
  return {.slot = at, .head = head};
}

std::uint32_t TextTable::look_up(std::string_view text) const {
  return slots_[find(text).slot].value;
}

void TextTable::add(std::string_view text, std::uint32_t amount) {
  const Place place = find(text);
  Slot& slot = slots_[place.slot];
  if (slot.value != 0) {
    slot.value += std::min(amount, ~slot.value);
    return;
  }
  slot = {.head = place.head, .value = amount, .length = static_cast<std::uint32_t>(text.size())};
  if (text.size() > kShortBytes) {
    slot.head |= long_texts_.size() << kHashBits;
    long_texts_ += text;
  }
  if (2 * ++size_ > slots_.size()) grow();
}

void TextTable::grow() {
  const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
  for (const Slot& slot : old) {
    if (slot.value != 0) slots_[find(text_of(slot)).slot] = slot;
  }
}

}  // namespace roundel::data
