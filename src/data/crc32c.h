#pragma once

#include <cstdint>
#include <string_view>

namespace roundel::data {

/// `before` is the checksum of the bytes that precede these, for a file that is read in pieces.
std::uint32_t crc32c(std::string_view bytes, std::uint32_t before = 0);

}  // namespace roundel::data
