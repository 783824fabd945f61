#include "core/text.h"

#include <array>

namespace roundel {
namespace {

constexpr char32_t kReplacement = 0xfffd;
constexpr std::string_view kNoBreakSpace = "\xc2\xa0";

void append_character(char32_t code, std::string& utf8) {
  if (code < 0x80) {
    utf8 += static_cast<char>(code);
    return;
  }
  const int trailing = 1 + static_cast<int>(code >= 0x800) + static_cast<int>(code >= 0x10000);
  utf8 += static_cast<char>((0xff80U >> trailing) | (code >> (6 * trailing)));
  for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) {
    utf8 += static_cast<char>(0x80 | ((code >> shift) & 0x3f));
  }
}

/// The length of the character that `text` starts with, or 0 if it is malformed.
std::size_t character_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  if (text.size() < length) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (const char letter : text.substr(1, length - 1)) {
    if ((letter & 0xc0) != 0x80) return 0;
    code = (code << 6) | (letter & 0x3f);
  }
  constexpr std::array<char32_t, 3> kSmallest{0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code < kSmallest[length - 2] || code > 0x10ffff || is_surrogate ? 0 : length;
}

/// 0x1a is the mark with which DOS programs end a file.
bool is_space(char letter) {
  return letter == ' ' || (letter >= '\t' && letter <= '\r') || letter == '\x1a';
}

}  // namespace

Encoding take_byte_order_mark(std::string_view& start) {
  const auto take = [&](std::string_view mark) {
    const bool found = start.starts_with(mark);
    if (found) start.remove_prefix(mark.size());
    return found;
  };
  if (take("\xff\xfe")) return Encoding::kUtf16Little;
  if (take("\xfe\xff")) return Encoding::kUtf16Big;
  take("\xef\xbb\xbf");
  return Encoding::kBytes;
}

std::size_t append_utf16(std::string_view bytes, Encoding encoding, std::string& utf8) {
  const std::size_t high = encoding == Encoding::kUtf16Little ? 1 : 0;
  const auto unit = [&](std::size_t at) -> char32_t {
    return static_cast<unsigned char>(bytes[at + high]) * 256U +
           static_cast<unsigned char>(bytes[at + 1 - high]);
  };
  std::size_t at = 0;
  for (; at + 2 <= bytes.size(); at += 2) {
    char32_t code = unit(at);
    if ((code & 0xfc00) == 0xd800) {
      if (at + 4 > bytes.size()) break;
      if ((unit(at + 2) & 0xfc00) == 0xdc00) {
        at += 2;
        code = 0x10000 + ((code & 0x3ff) << 10) + (unit(at) & 0x3ff);
      }
    }
    append_character(code >= 0xd800 && code < 0xe000 ? kReplacement : code, utf8);
  }
  return at;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string to_utf8(std::string_view text) {
  if (is_utf8(text)) return std::string(text);
  // Bytes 0x80 to 0x9f; all others equal their code point.
  constexpr std::u16string_view kWindows1252 =
      u"€\ufffd‚ƒ„…†‡ˆ‰Š‹Œ\ufffdŽ\ufffd\ufffd‘’“”•–—˜™š›œ\ufffdžŸ";
  static_assert(kWindows1252.size() == 32);
  std::string utf8;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    append_character(byte >= 0x80 && byte < 0xa0 ? kWindows1252[byte - 0x80] : byte, utf8);
  }
  return utf8;
}

std::string_view trim(std::string_view text) {
  while (!text.empty() && (is_space(text.front()) || text.starts_with(kNoBreakSpace))) {
    text.remove_prefix(is_space(text.front()) ? 1 : kNoBreakSpace.size());
  }
  while (!text.empty() && (is_space(text.back()) || text.ends_with(kNoBreakSpace))) {
    text.remove_suffix(is_space(text.back()) ? 1 : kNoBreakSpace.size());
  }
  return text;
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

}  // namespace roundel
