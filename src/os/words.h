#pragma once

// Text on its way through command lines that other programs parse.

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace roundel {

using Words = std::vector<std::string>;

/// A line from which a POSIX shell recovers exactly these words.
std::string shell_line(std::span<const std::string> words);

/// Splits as a POSIX shell does, but expands nothing. Throws UsageError at an open quote.
Words split_like_shell(std::string_view line);

/// The pieces between separators, empty ones included.
Words split(std::string_view text, char separator);

/// Rewrites a word so that no mpirun or shell takes it for an option, a separator or a quotation.
/// A plain word stays as it is; any other gets a leading "+", and %XX for each special byte.
std::string armor(std::string_view word);
std::string unarmor(std::string_view word);

/// In quotes, cut short if long, and with unprintable bytes spelled out: for messages.
std::string shown(std::string_view text);

/// With a blank for each control character, so that it stays one line and a terminal only shows it.
std::string one_line(std::string_view text);

/// The value of decimal digits, if that is all there is and it fits.
std::optional<int> whole_number(std::string_view text);

/// Of a file that someone wrote by hand, or of what a script prints.
inline constexpr std::size_t kMaxTextBytes = std::size_t{1} << 20U;

}  // namespace roundel
