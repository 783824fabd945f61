#pragma once

#include <cstdint>
#include <string_view>

namespace roundel {

/// FNV-1a. Unlike std::hash it is the same in every build, so ranks can derive names from it.
constexpr std::uint64_t hash(std::string_view text) {
  std::uint64_t value = 0xCBF29CE484222325;
  for (const char letter : text)
    value = (value ^ static_cast<unsigned char>(letter)) * 0x100000001B3;
  return value;
}

}  // namespace roundel
