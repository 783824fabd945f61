#include "kernels/kernels.h"

#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <numeric>

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include "support/reference.h"

namespace roundel::test {
namespace {

constexpr std::array kHalfTypes{DType::kFloat16, DType::kBfloat16};

/// Runs each test on every instruction set that is both compiled in and available.
class Kernels : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(Targets, Kernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

void expect_same(const Numbers& actual, const Numbers& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(actual[i]) && std::isnan(expected[i])) continue;
    ASSERT_EQ(actual[i], expected[i]) << "at " << i;
  }
}

Numbers converted(DType from, const Numbers& values, DType to) {
  Bytes output(values.size() * size_of(to));
  kernels::convert(from, encode(from, values).data(), to, output.data(), values.size());
  return decode(to, output.data(), values.size());
}

/// The buffers start at odd addresses.
Numbers reduced(const Request& request, DType dtype, const std::vector<Numbers>& inputs) {
  std::vector<Bytes> buffers;
  std::vector<const std::byte*> sources;
  for (const Numbers& input : inputs) {
    Bytes& buffer = buffers.emplace_back(encode(dtype, input));
    buffer.insert(buffer.begin(), std::byte{});
    sources.push_back(buffer.data() + 1);
  }
  std::byte* const in_place = buffers.back().data() + 1;
  kernels::reduce({request.op, request.prescale, request.postscale}, dtype, sources, {&in_place, 1},
                  inputs[0].size());
  return decode(dtype, in_place, inputs[0].size());
}

Numbers every_value_of(DType half) {
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  return decode(half, patterns.data(), patterns.size());
}

TEST(Reference, AgreesWithKnownBitPatterns) {
  const std::array<std::uint16_t, 4> patterns{0x3C00, 0x7BFF, 0x0001, 0xC000};
  EXPECT_EQ(decode(DType::kFloat16, patterns.data(), 4), (Numbers{1, 65504, 0x1p-24L, -2}));
  EXPECT_EQ(decode(DType::kBfloat16, patterns.data(), 1), (Numbers{0x1p-7L}));
  EXPECT_EQ(represent(DType::kFloat32, 0.1L), 0.1f);
  EXPECT_EQ(represent(DType::kFloat16, 65520), INFINITY);
  EXPECT_EQ(represent(DType::kInt8, 200), -56);
}

TEST_P(Kernels, WidensEvery16BitValueExactly) {
  for (const DType half : kHalfTypes) {
    const Numbers values = every_value_of(half);
    expect_same(converted(half, values, DType::kFloat32), values);
    expect_same(converted(half, values, DType::kFloat64), values);
  }
}

TEST_P(Kernels, NarrowsToNearestEvenAroundEveryTie) {
  for (const DType half : kHalfTypes) {
    const Numbers grid = every_value_of(half);
    Numbers inputs{std::numeric_limits<float>::max(), 65519.996f, 65520, 1e-30f, INFINITY};
    for (std::size_t i = 1; i < grid.size(); ++i) {
      const auto tie = static_cast<float>((grid[i - 1] + grid[i]) / 2);
      inputs.insert(inputs.end(),
                    {grid[i], tie, std::nextafter(tie, 0.0f), std::nextafter(tie, 2 * tie)});
    }
    Numbers expected = inputs;
    for (Number& value : expected) value = represent(half, value);
    expect_same(converted(DType::kFloat32, inputs, half), expected);
  }
}

TEST_P(Kernels, Float64IsScaledBeforeItIsNarrowed) {
  std::array<std::byte, 2> output{};
  kernels::convert(DType::kFloat64, encode(DType::kFloat64, {0x1p200L}).data(), DType::kFloat16,
                   output.data(), 1, 0x1p-190);
  EXPECT_EQ(decode(DType::kFloat16, output.data(), 1), Numbers{1024});
}

TEST_P(Kernels, NanWithOnlyLowBitsSetStaysNan) {
  const std::array<std::uint32_t, 2> patterns{0x7F800001, 0xFFFFFFFF};
  for (const DType half : kHalfTypes) {
    std::array<std::byte, 4> output{};
    kernels::convert(DType::kFloat32, std::as_bytes(std::span(patterns)).data(), half,
                     output.data(), 2);
    expect_same(decode(half, output.data(), 2), {NAN, NAN});
  }
}

TEST_P(Kernels, ReducesLikeTheReference) {
  std::mt19937 random(1);
  for (int type = 1; type < kDTypeCount; ++type) {
    for (const ReduceOp op :
         {ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      for (std::size_t members = 1; members <= 5; ++members) {
        const auto dtype = static_cast<DType>(type);
        SCOPED_TRACE(fmt::format("{} {} of {}", to_string(dtype), to_string(op), members));
        const bool scaled = members % 2 == 1;
        const Request request{
            .op = op, .prescale = scaled ? 0.3 : 1, .postscale = scaled ? 0.75 : 1};
        std::vector<Numbers> inputs(members);
        const std::size_t count = 1 + random() % 700;
        for (Numbers& input : inputs) input = random_values(dtype, count, random);
        expect_same(reduced(request, dtype, inputs), reduce_serially(request, dtype, inputs));
      }
    }
  }
}

TEST_P(Kernels, NanWinsMinAndMaxFromEitherSide) {
  const Numbers ones(67, 1);
  const Numbers nans(67, NAN);
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    expect_same(reduced({.op = op}, DType::kFloat32, {ones, nans, ones}), nans);
    expect_same(reduced({.op = op}, DType::kFloat16, {nans, ones}), nans);
  }
}

TEST_P(Kernels, AveragesDoNotOverflow) {
  EXPECT_EQ(reduced({}, DType::kFloat16, {{40000}, {40000}, {40000}}), Numbers{40000});
  EXPECT_EQ(reduced({}, DType::kInt8, {{127, -128}, {126, -127}}), (Numbers{126, -127}));
  const Number most = std::numeric_limits<std::int64_t>::max();
  EXPECT_EQ(reduced({}, DType::kInt64, {{most}, {most - 2}}), Numbers{most - 1});
  // In float64, 49 * (1 / 49) is below 1.
  EXPECT_EQ(reduced({}, DType::kInt32, std::vector<Numbers>(49, {1})), Numbers{1});
}

TEST_P(Kernels, ScaledIntegersSaturate) {
  EXPECT_EQ(reduced({.op = ReduceOp::kMax, .postscale = 1e30}, DType::kInt16, {{5, -5}, {1, -6}}),
            (Numbers{32767, -32768}));
}

TEST_P(Kernels, IgnoreAndKeepTheThreadsRoundingMode) {
  const std::array one{1.0f};
  const std::array tiny{0x1p-30f};
  const std::array sources{std::as_bytes(std::span(one)).data(),
                           std::as_bytes(std::span(tiny)).data()};
  float sum = 0;
  auto* const output = reinterpret_cast<std::byte*>(&sum);
  std::fesetround(FE_UPWARD);
  kernels::reduce({}, DType::kFloat32, sources, {&output, 1}, 1);
  const volatile float addend = tiny[0];
  const volatile float callers_sum = 1.0f + addend;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(sum, 1.0f);
  EXPECT_GT(callers_sum, 1.0f);
}

TEST_P(Kernels, StreamCopyTouchesExactlyItsRange) {
  std::mt19937 random(2);
  const Bytes source = encode(DType::kUint8, random_values(DType::kUint8, 400, random));
  for (std::size_t offset = 0; offset < 70; ++offset) {
    const std::size_t length = random() % source.size();
    const Bytes blank(500, std::byte{0xFF});
    Bytes expected = blank;
    std::copy_n(source.data(), length, &expected[offset]);
    for (const bool around_cache : {false, true}) {
      Bytes copied = blank;
      kernels::copy_out(source.data(), &copied[offset], length, around_cache);
      ASSERT_EQ(copied, expected);
    }
  }
}

TEST_P(Kernels, RelayTouchesExactlyItsRanges) {
  std::mt19937 random(3);
  const Bytes input = encode(DType::kUint8, random_values(DType::kUint8, 400, random));
  const Bytes filled = encode(DType::kUint8, random_values(DType::kUint8, 500, random));
  for (std::size_t offset = 0; offset < 70; ++offset) {
    const std::size_t length = random() % input.size();
    const std::size_t in_block = random() % 70;
    const Bytes blank(500, std::byte{0xFF});
    Bytes expected_output = blank;
    Bytes expected_block = filled;
    std::copy_n(&filled[in_block], length, &expected_output[offset]);
    std::copy_n(input.data(), length, &expected_block[in_block]);
    for (const bool around_cache : {false, true}) {
      Bytes output = blank;
      Bytes block = filled;
      kernels::relay(input.data(), &block[in_block], &output[offset], length, around_cache);
      ASSERT_EQ(output, expected_output);
      ASSERT_EQ(block, expected_block);
    }
  }
}

}  // namespace
}  // namespace roundel::test
