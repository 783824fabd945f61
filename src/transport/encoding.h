#pragma once

// The primitives of messages between ranks. Numbers are little-endian base 128, so that the
// announcement of a typical small operation fits in one cache line.

#include <cstdint>
#include <string>
#include <string_view>

#include "roundel/errors.h"

namespace roundel {

inline void put_long_number(std::string& message, std::uint64_t rest) {
  for (; rest >= 0x80; rest >>= 7) message.push_back(static_cast<char>(rest | 0x80));
  message.push_back(static_cast<char>(rest));
}

template <typename Number>
[[gnu::always_inline]] inline void put_number(std::string& message, Number number) {
  const auto value = static_cast<std::uint64_t>(number);
  if (value < 0x80) {
    message.push_back(static_cast<char>(value));
  } else {
    put_long_number(message, value);
  }
}

/// Writes what `put_text` would, where `write` appends the text.
template <typename Write>
void put_text_with(std::string& message, const Write& write) {
  const std::size_t at = message.size();
  message.push_back(0);
  write();
  const std::size_t length = message.size() - at - 1;
  message[at] = static_cast<char>(length);
  if (length < 0x80) return;
  std::string prefix;
  put_long_number(prefix, length);
  message.replace(at, 1, prefix);
}

inline void put_text(std::string& message, std::string_view text) {
  put_number(message, text.size());
  message.append(text);
}

class Reader {
 public:
  explicit Reader(std::string_view message) : rest_(message) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }

  template <typename Number = std::size_t>
  Number number() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(take(1)[0]);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) break;
    }
    return static_cast<Number>(value);
  }

  std::string_view text() { return take(number()); }

 private:
  std::string_view take(std::size_t bytes) {
    if (bytes > rest_.size()) throw Error("a message between ranks is cut short");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace roundel
