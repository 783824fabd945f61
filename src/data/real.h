#pragma once

#include <optional>
#include <string_view>

namespace roundel::data {

/// The whole of `text` as a finite number in C's notation, or nothing.
std::optional<double> parse_real(std::string_view text);

}  // namespace roundel::data
