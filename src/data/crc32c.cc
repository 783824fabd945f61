#include "data/crc32c.h"

#include <array>

#include "data/values.h"

namespace roundel::data {
namespace {

/// Entry [k][b] is the remainder of byte b followed by k zero bytes.
constexpr auto kRemainders = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ (remainder % 2 * 0x82f63b78);
      table[byte] = remainder;
    }
  }
  return tables;
}();

std::uint32_t finish(std::uint32_t crc, std::string_view tail) {
  for (const char byte : tail) {
    crc = (crc >> 8) ^ kRemainders[0][(crc ^ static_cast<unsigned char>(byte)) & 0xff];
  }
  return ~crc;
}

#ifdef __x86_64__
[[gnu::target("sse4.2")]] std::uint32_t hardware_crc32c(std::string_view bytes) {
  std::uint64_t crc = 0xffffffff;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    crc = __builtin_ia32_crc32di(crc, load<std::uint64_t>(&bytes.front()));
  }
  return finish(static_cast<std::uint32_t>(crc), bytes);
}
#endif

}  // namespace

std::uint32_t portable_crc32c(std::string_view bytes) {
  std::uint32_t crc = 0xffffffff;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    const std::uint64_t word = load<std::uint64_t>(&bytes.front()) ^ crc;
    crc = 0;
    for (std::size_t i = 0; i < 8; ++i) crc ^= kRemainders[7 - i][(word >> (8 * i)) & 0xff];
  }
  return finish(crc, bytes);
}

std::uint32_t crc32c(std::string_view bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) return hardware_crc32c(bytes);
#endif
  return portable_crc32c(bytes);
}

}  // namespace roundel::data
