#include "os/words.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <system_error>

#include <fmt/core.h>

#include "core/text.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

bool is_plain(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
         std::string_view("_-./,:=@").find(letter) != std::string_view::npos;
}

std::string shell_word(std::string_view word) {
  const auto is_safe = [](char letter) {
    return is_plain(letter) || letter == '+' || letter == '%';
  };
  if (!word.empty() && std::ranges::all_of(word, is_safe)) return std::string(word);
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

/// Moves the text inside the quotation that starts at `line[at]` to `word`, and returns its end.
std::size_t take_quotation(std::string_view line, std::size_t at, std::string& word) {
  const char quote = line[at];
  for (++at; at < line.size() && line[at] != quote; ++at) {
    if (quote == '"' && line[at] == '\\' && line.find_first_of("\"\\$`", at + 1) == at + 1) ++at;
    word += line[at];
  }
  if (at == line.size()) throw UsageError(fmt::format("{} has an unclosed quote", shown(line)));
  return at;
}

}  // namespace

std::string shell_line(std::span<const std::string> words) {
  std::string line;
  for (const std::string& word : words)
    line.append(line.empty() ? "" : " ").append(shell_word(word));
  return line;
}

Words split_like_shell(std::string_view line) {
  Words words;
  bool in_word = false;
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (line.substr(at).starts_with("\\\n")) {
      ++at;
      continue;
    }
    const bool is_space = kSpace.find(line[at]) != std::string_view::npos;
    if (!is_space && !in_word) words.emplace_back();
    in_word = !is_space;
    if (line[at] == '\'' || line[at] == '"') {
      at = take_quotation(line, at, words.back());
    } else if (in_word) {
      if (line[at] == '\\' && at + 1 < line.size()) ++at;
      words.back() += line[at];
    }
  }
  return words;
}

Words split(std::string_view text, char separator) {
  Words pieces(1);
  for (const char letter : text) {
    if (letter == separator) {
      pieces.emplace_back();
    } else {
      pieces.back() += letter;
    }
  }
  return pieces;
}

std::string armor(std::string_view word) {
  if (word.find_first_not_of("-:=") == 0 && std::ranges::all_of(word, is_plain)) {
    return std::string(word);
  }
  std::string armored = "+";
  for (const char letter : word) {
    armored += is_plain(letter) ? std::string(1, letter)
                                : fmt::format("%{:02X}", static_cast<unsigned char>(letter));
  }
  return armored;
}

std::string unarmor(std::string_view word) {
  if (!word.starts_with('+')) return std::string(word);
  std::string plain;
  for (std::size_t at = 1; at < word.size(); ++at) {
    auto byte = static_cast<unsigned char>(word[at]);
    if (byte == '%' && at + 2 < word.size()) {
      std::from_chars(word.data() + at + 1, word.data() + at + 3, byte, 16);
      at += 2;
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

std::string shown(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  std::string quoted = "'";
  for (const char letter : text.substr(0, kLongest)) {
    const auto byte = static_cast<unsigned char>(letter);
    quoted += byte >= ' ' && byte <= '~' ? std::string(1, letter) : fmt::format("\\x{:02x}", byte);
  }
  return quoted + (text.size() > kLongest ? "...'" : "'");
}

std::string one_line(std::string_view text) {
  std::string line(text);
  std::ranges::replace_if(line, [](unsigned char byte) { return byte < ' ' || byte == 0x7f; }, ' ');
  return line;
}

std::optional<int> whole_number(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || text.starts_with('-')) {
    return std::nullopt;
  }
  return value;
}

}  // namespace roundel
