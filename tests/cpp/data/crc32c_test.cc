#include "data/crc32c.h"

#include <random>
#include <string>

#include <gtest/gtest.h>

namespace roundel::data {
namespace {

TEST(Checksum, IsTheSameWhereverTheBytesAreCut) {
  std::mt19937 random(1);
  std::string bytes(10'000, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  const std::string_view all = bytes;
  const std::uint32_t expected = portable_crc32c(all);
  for (const std::size_t cut : {0, 1, 8, 3071, 3072, 3073, 6144, 9999, 10'000}) {
    EXPECT_EQ(crc32c(all.substr(cut), crc32c(all.substr(0, cut))), expected) << cut;
    EXPECT_EQ(portable_crc32c(all.substr(cut), crc32c(all.substr(0, cut))), expected) << cut;
  }
}

}  // namespace
}  // namespace roundel::data
