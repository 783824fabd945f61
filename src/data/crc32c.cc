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
/// The instruction takes three cycles and can start in each, so three lanes of this length run at
/// once.
constexpr std::size_t kLane = 1024;

/// Entry [k][b] is what a lane of zero bytes makes of a remainder whose byte k is b.
constexpr auto kPastLane = [] {
  std::array<std::array<std::uint32_t, 256>, 4> tables{};
  for (std::uint32_t bit = 0; bit < 32; ++bit) {
    std::uint32_t crc = 1U << bit;
    for (std::size_t i = 0; i < kLane; ++i) crc = (crc >> 8) ^ kRemainders[0][crc & 0xff];
    for (std::uint32_t byte = 0; byte < 256; ++byte)
      tables[bit / 8][byte] ^= (byte >> bit % 8) % 2 * crc;
  }
  return tables;
}();

std::uint32_t past_lane(std::uint64_t crc) {
  return kPastLane[0][crc & 0xff] ^ kPastLane[1][(crc >> 8) & 0xff] ^
         kPastLane[2][(crc >> 16) & 0xff] ^ kPastLane[3][(crc >> 24) & 0xff];
}

[[gnu::target("sse4.2")]] std::uint32_t hardware_crc32c(std::string_view bytes,
                                                        std::uint32_t before) {
  std::uint64_t crc = ~before;
  for (; bytes.size() >= 3 * kLane; bytes.remove_prefix(3 * kLane)) {
    std::uint64_t second = 0;
    std::uint64_t third = 0;
    for (std::size_t i = 0; i < kLane; i += 8) {
      crc = __builtin_ia32_crc32di(crc, load<std::uint64_t>(&bytes[i]));
      second = __builtin_ia32_crc32di(second, load<std::uint64_t>(&bytes[kLane + i]));
      third = __builtin_ia32_crc32di(third, load<std::uint64_t>(&bytes[2 * kLane + i]));
    }
    crc = past_lane(past_lane(crc) ^ second) ^ third;
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    crc = __builtin_ia32_crc32di(crc, load<std::uint64_t>(&bytes.front()));
  }
  return finish(static_cast<std::uint32_t>(crc), bytes);
}
#endif

}  // namespace

static std::uint32_t portable_crc32c(std::string_view bytes, std::uint32_t before) {
  std::uint32_t crc = ~before;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    const std::uint64_t word = load<std::uint64_t>(&bytes.front()) ^ crc;
    crc = 0;
    for (std::size_t i = 0; i < 8; ++i) crc ^= kRemainders[7 - i][(word >> (8 * i)) & 0xff];
  }
  return finish(crc, bytes);
}

std::uint32_t crc32c(std::string_view bytes, std::uint32_t before) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) return hardware_crc32c(bytes, before);
#endif
  return portable_crc32c(bytes, before);
}

}  // namespace roundel::data
