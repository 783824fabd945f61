#include "data/sampling.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <numeric>
#include <set>
#include <vector>

#include <gtest/gtest.h>

namespace roundel::data {
namespace {

constexpr std::size_t kSamples = 10'007;

/// Every value of sample i is i, and its second bag holds that i % 3 times.
class Counting final : public Source {
 public:
  [[nodiscard]] std::size_t samples() const override { return kSamples; }
  void read_ids(std::size_t feature, SampleRange range, Bags& bags) override {
    bags = {.ids = {}, .offsets = {0}};
    for (std::size_t i = range.begin; i < range.begin + range.count; ++i) {
      bags.ids.insert(bags.ids.end(), feature == 0 ? 1 : i % 3, static_cast<std::int32_t>(i));
      bags.offsets.push_back(static_cast<std::int32_t>(bags.ids.size()));
    }
  }
  void read_numerical(SampleRange range, std::span<float> values) override {
    std::iota(values.begin(), values.end(), static_cast<float>(range.begin));
  }
  void read_labels(SampleRange range, std::span<float> labels) override {
    read_numerical(range, labels);
  }
};

FeatureSpec spec() { return {.categorical = {{.hotness = 1}, {.hotness = 2}}, .numerical = {"x"}}; }

/// The numbers of the samples, whose features must all have stayed together.
std::vector<int> read(Source& source, std::size_t first, std::size_t count, std::size_t batch) {
  std::vector<int> numbers;
  for (std::size_t done = 0; done < count; done += batch) {
    const SampleRange range{.begin = first + done, .count = std::min(batch, count - done)};
    Bags single;
    Bags several;
    std::vector<float> values(range.count);
    std::vector<float> labels(range.count);
    source.read_ids(0, range, single);
    source.read_ids(1, range, several);
    source.read_numerical(range, values);
    source.read_labels(range, labels);
    EXPECT_EQ(values, labels);
    EXPECT_EQ(std::vector<int>(labels.begin(), labels.end()), single.ids);
    Bags expected{.ids = {}, .offsets = {0}};
    for (const int id : single.ids) {
      expected.ids.insert(expected.ids.end(), id % 3, id);
      expected.offsets.push_back(static_cast<int>(expected.ids.size()));
    }
    EXPECT_EQ(several.ids, expected.ids);
    EXPECT_EQ(several.offsets, expected.offsets);
    numbers.insert(numbers.end(), single.ids.begin(), single.ids.end());
  }
  return numbers;
}

std::vector<int> share_of(const Sampling& sampling) {
  const auto source = open_held_out(std::make_unique<Counting>(), spec(), sampling);
  return read(*source, 0, source->samples(), 300);
}

std::vector<int> epoch_of(const Sampling& sampling, std::size_t epoch, std::size_t batch = 300) {
  const std::size_t samples = kSamples - sampling.held_out(kSamples);
  return read(*open_epochs(std::make_unique<Counting>(), spec(), sampling, samples),
              epoch * samples, samples, batch);
}

std::vector<int> all_samples() {
  std::vector<int> all(kSamples);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

TEST(Sampling, EachEpochIsANewOrderOfWhatIsNotHeldOutHoweverManyWindowsItTakes) {
  for (const std::size_t window : {1100U, 20'000U}) {
    const Sampling sampling{.seed = 3, .period = 7, .window_bytes = window * sample_bytes(spec())};
    const std::vector<int> share = share_of(sampling);
    ASSERT_EQ(share.size(), kSamples / 7);
    std::vector<int> second = epoch_of(sampling, 1);
    EXPECT_NE(second, epoch_of(sampling, 0));
    EXPECT_EQ(second, epoch_of(sampling, 1, 2501));
    // Any stretch stands for the whole file.
    for (auto first = second.begin(); second.end() - first >= 500; first += 500) {
      EXPECT_NEAR(std::accumulate(first, first + 500, 0.0) / 500 / kSamples, 0.5, 0.05);
    }
    second.insert(second.end(), share.begin(), share.end());
    std::ranges::sort(second);
    EXPECT_EQ(second, all_samples());
  }
}

TEST(Sampling, TheSeedDrawsTheShare) {
  const std::vector<int> share = share_of({.seed = 1, .period = 7});
  EXPECT_NE(share, share_of({.seed = 2, .period = 7}));
  std::set<int> places;
  for (const int sample : share) places.insert(sample % 7);
  EXPECT_EQ(places.size(), 7);
}

TEST(Sampling, DataThatKeepsItsOrderGivesUpItsEnd) {
  const Sampling sampling{.period = 3, .keep_order = true, .window_bytes = 40'000};
  std::vector<int> joined = epoch_of(sampling, 2);
  const std::vector<int> share = share_of(sampling);
  joined.insert(joined.end(), share.begin(), share.end());
  EXPECT_EQ(joined, all_samples());
}

}  // namespace
}  // namespace roundel::data
