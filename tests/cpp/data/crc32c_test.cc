#include "data/crc32c.h"

#include <random>
#include <string>

#include <gtest/gtest.h>

namespace roundel::data {
namespace {

std::uint32_t bit_by_bit(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc % 2 * 0x82f63b78);
  }
  return ~crc;
}

TEST(Checksum, MatchesTheStandard) {
  EXPECT_EQ(crc32c("123456789"), 0xe3069283);
  EXPECT_EQ(crc32c(std::string(32, '\xff')), 0x62a8ab43);
}

TEST(Checksum, IsTheSameWhereverTheBytesAreCut) {
  std::mt19937 random(1);
  std::string bytes(10'000, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  const std::string_view all = bytes;
  const std::uint32_t expected = bit_by_bit(all);
  for (const std::size_t cut : {0, 1, 7, 8, 39, 3071, 3072, 3073, 6144, 9999, 10'000}) {
    EXPECT_EQ(crc32c(all.substr(cut), crc32c(all.substr(0, cut))), expected) << cut;
    EXPECT_EQ(crc32c(all.substr(0, cut)), bit_by_bit(all.substr(0, cut))) << cut;
  }
}

}  // namespace
}  // namespace roundel::data
