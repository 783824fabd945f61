#pragma once

#include <cstdint>
#include <string_view>

namespace roundel::data {

std::uint32_t crc32c(std::string_view bytes);
/// What `crc32c` falls back on where the processor has no instruction for it.
std::uint32_t portable_crc32c(std::string_view bytes);

}  // namespace roundel::data
