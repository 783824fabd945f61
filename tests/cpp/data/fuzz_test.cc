#include <algorithm>
#include <array>
#include <random>

#include <gtest/gtest.h>

#include "data/fuzz_targets.h"

namespace roundel::data {
namespace {

using namespace std::string_view_literals;

constexpr std::array kTokens{
    "\""sv, ","sv, "\n"sv, "\r"sv,   "\t"sv,   " "sv,     ";"sv,
    "\0"sv, "-"sv, "."sv,  "\xff"sv, "\x80"sv, "1e308"sv, "99999999999999999999"sv,
    "["sv,  "{"sv, ": "sv, "&a "sv,  "*a"sv,   "="sv,     "\\"sv};

void mutate(std::string& bytes, std::mt19937& random) {
  const auto position = [&] { return random() % (bytes.size() + 1); };
  const std::size_t at = position();
  switch (random() % 8) {
    case 0:
      bytes.resize(at);
      break;
    case 1:
      bytes.erase(at, 1 + random() % 8);
      break;
    case 2:
      bytes.insert(at, bytes.substr(position(), 24));
      break;
    case 3:
    case 4:
      if (at < bytes.size()) bytes[at] = static_cast<char>(bytes[at] ^ (1 << (random() % 8)));
      break;
    default:
      bytes.replace(at, random() % 2, kTokens[random() % kTokens.size()]);
  }
}

class Fuzz : public testing::TestWithParam<std::string_view> {};

TEST_P(Fuzz, MutatedInputIsReadOrRefused) {
  const std::vector<FuzzTarget> targets = fuzz_targets();
  const FuzzTarget& target = *std::ranges::find(targets, GetParam(), &FuzzTarget::name);
  const Scratch scratch;
  for (const std::string& seed : target.seeds) target.run(scratch, seed);
  std::mt19937 random(1);
  std::size_t refused = 0;
  for (std::size_t round = 0; round < 400; ++round) {
    std::string bytes = target.seeds[round % target.seeds.size()];
    for (std::size_t i = 0; i <= round / 150; ++i) mutate(bytes, random);
    SCOPED_TRACE(testing::PrintToString(bytes));
    try {
      target.run(scratch, bytes);
    } catch (const UsageError&) {
      ++refused;
    } catch (const std::exception& error) {
      FAIL() << error.what();
    }
  }
  EXPECT_GT(refused, 20);
}

INSTANTIATE_TEST_SUITE_P(Parsers, Fuzz,
                         testing::Values("spec", "flags", "criteo", "records", "csv", "transcode",
                                         "example", "framing"),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace roundel::data
