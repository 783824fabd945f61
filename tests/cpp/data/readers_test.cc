#include <algorithm>
#include <cmath>
#include <set>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "data/example.h"
#include "data/prefetcher.h"
#include "data/prepare/transcribe.h"
#include "data/random.h"
#include "data/support.h"

namespace roundel::data {
namespace {

constexpr std::size_t kSamples = 45;

/// kSamples of synthetic data, written in another format with records of 7.
struct Written {
  explicit Written(Format kind, std::int64_t numerical = 3)
      : format(kind),
        original(synthetic_spec({100, 30000, 70000}, {1, kind == Format::kTfRecords ? 3 : 1, 1},
                                {1.0}, numerical),
                 {.seed = 5, .train_batches = 1, .test_batches = 0}) {
    transcribe({.output = scratch / "d", .threads = 2},
               {.command = "test", .options = "", .inputs = {}}, original,
               {.format = kind, .batch_size = kSamples, .record_size = 7});
  }

  [[nodiscard]] Dataset open() const { return {format, scratch / "d/feature_spec.yaml"}; }

  void read_all() const {
    Batch batch;
    open().reader(Split::kTrain, kSamples, {.features = {0, 1, 2}}).read(0, batch);
  }

  void patch(const std::string& file, std::size_t offset, std::string_view bytes) const {
    scratch.write(file, contents(scratch / file).replace(offset, bytes.size(), bytes));
  }

  Scratch scratch;
  Format format;
  Dataset original;
};

template <typename T>
std::vector<T> slice(const std::vector<T>& values, std::size_t begin, std::size_t count) {
  const std::span<const T> part = std::span(values).subspan(begin, count);
  return {part.begin(), part.end()};
}

/// `whole` holds every sample and feature; `part` features 2 and 1 of a batch that starts at
/// `first`.
void expect_part_of(const Batch& whole, const Batch& part, std::size_t first) {
  const std::size_t width = whole.numerical.size() / whole.global_size;
  const SampleRange dense{.begin = first + part.dense_samples.begin,
                          .count = part.dense_samples.count};
  EXPECT_EQ(part.labels, slice(whole.labels, dense.begin, dense.count));
  EXPECT_EQ(part.numerical, slice(whole.numerical, dense.begin * width, dense.count * width));
  for (std::size_t i = 0; i < 2; ++i) {
    const Bags& all = whole.features[2 - i];
    const std::size_t hotness = all.ids.size() / whole.global_size;
    EXPECT_EQ(part.features[i].ids, slice(all.ids, (first + part.id_samples.begin) * hotness,
                                          part.id_samples.count * hotness));
    EXPECT_EQ(part.features[i].offsets, slice(all.offsets, 0, part.id_samples.count + 1));
  }
}

void expect_shares_match(const Dataset& dataset, const Batch& whole, std::size_t size) {
  constexpr std::size_t kRanks = 4;
  std::size_t seen = 0;
  for (std::size_t rank = 0; rank < kRanks; ++rank) {
    const Share own{.index = rank, .count = kRanks};
    BatchReader reader =
        dataset.reader(Split::kTrain, size,
                       {.features = {2, 1}, .ids = rank % 2 == 0 ? own : Share(), .dense = own});
    Batch batch;
    for (std::size_t index = reader.batches(); index-- > 0;) {
      reader.read(index, batch);
      expect_part_of(whole, batch, index * size);
      seen += batch.labels.size();
    }
  }
  EXPECT_EQ(seen, dataset.reader(Split::kTrain, size, {}).samples());
}

TEST(Readers, GiveEveryRankItsShareOfAnyBatchSize) {
  for (const Format format : {Format::kSplitBinary, Format::kTfRecords}) {
    for (const std::int64_t numerical : {0, 3}) {
      const Written written(format, numerical);
      Batch whole;
      written.original.reader(Split::kTrain, kSamples, {.features = {0, 1, 2}}).read(0, whole);
      for (const std::size_t size : {3, 7, 22, 100})
        expect_shares_match(written.open(), whole, size);
      expect_shares_match(written.original, whole, 22);
      EXPECT_EQ(written.open().reader(Split::kTrain, 22, {}).samples(), kSamples);
      EXPECT_EQ(written.open().reader(Split::kTest, 22, {}).batches(), 0);
    }
  }
}

TEST(Readers, ReuseABatchsMemory) {
  for (const Format format : {Format::kSplitBinary, Format::kTfRecords}) {
    const Written written(format);
    BatchReader reader = written.open().reader(Split::kTrain, 7, {.features = {1}});
    Batch batch;
    reader.read(0, batch);
    const auto places = [&] {
      return std::tuple(batch.features[0].ids.data(), batch.features[0].offsets.data(),
                        batch.numerical.data(), batch.labels.data());
    };
    const auto before = places();
    for (const std::size_t index : {6, 1, 2}) reader.read(index, batch);
    EXPECT_TRUE(places() == before);
  }
}

TEST(SplitBinary, RefusesDamageWithFilePositionAndCause) {
  const Written written(Format::kSplitBinary);
  written.patch("d/train/numerical.bin", 62, {"\x00\x7c", 2});
  EXPECT_REFUSED(written.read_all(),
                 "numerical.bin', sample 10 (byte 62): the numerical value inf");
  written.patch("d/train/label.bin", 44, "\x02");
  EXPECT_REFUSED(written.read_all(), "label.bin', sample 44 (byte 44): the label 2 is neither");
  written.patch("d/train/cat_1.bin", 6, "0u");  // 0x7530.
  EXPECT_REFUSED(written.read_all(), "cat_1.bin', sample 3 (byte 6): the id 30000 is out of range");
  written.patch("d/train/cat_0.bin", 9, "\xff");
  EXPECT_REFUSED(written.read_all(), "cat_0.bin', sample 9 (byte 9): the id -1 is out of range");
  std::filesystem::resize_file(written.scratch / "d/train/cat_2.bin", 176);
  EXPECT_REFUSED(written.open().reader(Split::kTrain, 1, {}), "cat_2.bin' ends at byte 176");
}

TEST(TfRecords, RefuseDamageWithFilePositionAndCause) {
  const Written written(Format::kTfRecords);
  const std::string file = "d/train/categorical_2/data_0.tfrecords";
  const std::string intact = contents(written.scratch / file);
  const std::size_t record = 16 + static_cast<unsigned char>(intact[0]);
  const std::string place = "data_0.tfrecords', batch 1 (byte " + std::to_string(record) + "): ";
  written.patch(file, record + 20, "?");
  EXPECT_REFUSED(written.read_all(), place + "bad checksum of the data");
  written.patch(file, record + 3, "?");
  EXPECT_REFUSED(written.read_all(), place + "bad checksum of the length");
  written.scratch.write(file, intact.substr(0, record + 30));
  EXPECT_REFUSED(written.read_all(), place + "the file is truncated");
  written.scratch.write(file, intact.substr(0, record));
  EXPECT_REFUSED(written.read_all(), "ends after 1 batches, but the split has 7");
  written.scratch.write("d/train/categorical_2/data_2.tfrecords", intact.substr(record));
  EXPECT_REFUSED(written.read_all(), "data_1.tfrecords': No such file");
}

TEST(Example, SaysWhatIsWrongWithItsBytes) {
  const std::string example = format_example("key", "value");
  EXPECT_EQ(parse_example(example, "key"), "value");
  EXPECT_REFUSED(parse_example(example.substr(0, example.size() - 1), "key"), "runs past the end");
  EXPECT_REFUSED(parse_example(example + example, "key"), "appears twice");
  EXPECT_REFUSED(parse_example("\x08" + std::string(11, '\xff'), "key"), "longer than 10 bytes");
  EXPECT_REFUSED(parse_example("\x0f", "key"), "not a protocol buffer");
  EXPECT_REFUSED(parse_example("\x08\x01", "key"), "has no feature");
}

TEST(Prefetcher, ServesAnyOrderAndThrowsOnlyForTheDamagedBatch) {
  const Written written(Format::kSplitBinary);
  written.patch("d/train/label.bin", 30, "\x07");
  BatchReader plain = written.open().reader(Split::kTrain, 10, {.features = {2}});
  Prefetcher prefetcher(written.open().reader(Split::kTrain, 10, {.features = {2}}));
  Batch expected;
  for (const std::size_t index : {0, 1, 2, 3, 3, 4, 0, 2, 4, 4, 1}) {
    if (index == 3) {
      EXPECT_REFUSED(prefetcher.get(index), "sample 30");
      continue;
    }
    plain.read(index, expected);
    EXPECT_EQ(prefetcher.get(index).features[0].ids, expected.features[0].ids);
  }
  EXPECT_REFUSED(prefetcher.get(5), "no batch 5");
}

std::vector<std::int32_t> draw(std::int64_t cardinality, double alpha, std::size_t count,
                               std::uint64_t first = 0) {
  std::vector<std::int32_t> ids(count);
  PowerLaw(cardinality, alpha).draw(7, first, ids);
  return ids;
}

/// The share of ids below `id`.
double cumulative(double id, double cardinality, double alpha) {
  if (alpha == 1) return std::log1p(id) / std::log1p(cardinality);
  return std::expm1((1 - alpha) * std::log1p(id)) /
         std::expm1((1 - alpha) * std::log1p(cardinality));
}

TEST(SyntheticIds, FollowThePowerLaw) {
  constexpr std::size_t kCount = 40000;
  for (const std::int64_t cardinality : std::vector<std::int64_t>{1, 4, 1000, kMaxCardinality}) {
    for (const double alpha : {0.0, 0.5, 0.9999, 1.0, 1.0001, 1.05, 1.45, 3.0, kMaxAlpha}) {
      const std::vector<std::int32_t> ids = draw(cardinality, alpha, kCount);
      EXPECT_TRUE(std::ranges::all_of(ids, [&](auto id) { return id >= 0 && id < cardinality; }));
      for (const std::int64_t id : {std::int64_t{1}, cardinality / 1000, cardinality * 3 / 4}) {
        const auto below = std::ranges::count_if(ids, [&](auto drawn) { return drawn < id; });
        const double share =
            cumulative(static_cast<double>(id), static_cast<double>(cardinality), alpha);
        EXPECT_NEAR(static_cast<double>(below), share * kCount,
                    1 + 4 * std::sqrt(kCount * share * (1 - share)))
            << cardinality << " " << alpha << " " << id;
      }
    }
  }
}

TEST(SyntheticIds, ReachRowsThatSinglePrecisionWouldSkip) {
  std::set<std::int32_t> residues;
  for (const std::int32_t id : draw(kMaxCardinality, 0, 20000)) {
    if (id > 1 << 30) residues.insert(id % 256);
  }
  EXPECT_EQ(residues.size(), 256);
}

TEST(SyntheticIds, DependOnPositionAloneOnEveryInstructionSet) {
  constexpr std::uint64_t kFirst = (std::uint64_t{1} << 32) - 300;
  const std::vector<std::int32_t> ids = draw(200000000, 1.05, 1000, kFirst);
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(draw(200000000, 1.05, 901, kFirst + 13), slice(ids, 13, 901));
    EXPECT_EQ(draw(200000000, 1.05, 3, kFirst + 301), slice(ids, 301, 3));
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Synthetic, DiffersBySeedSplitBatchAndFeature) {
  std::set<std::vector<std::int32_t>> ids;
  std::set<std::vector<float>> dense;
  for (std::size_t i = 0; i < 8; ++i) {
    Batch batch;
    Dataset(synthetic_spec({1000, 1000}, {2}, {1.05}, 1), {.seed = i % 2})
        .reader(kSplits[i / 2 % 2], 64, {.features = {0, 1}})
        .read(i / 4, batch);
    ids.insert({batch.features[0].ids, batch.features[1].ids});
    dense.insert({batch.numerical, batch.labels});
  }
  EXPECT_EQ(ids.size(), 16);
  EXPECT_EQ(dense.size(), 16);
  EXPECT_REFUSED(synthetic_spec({5, 5, 5}, {1, 2}, {1}, 0), "3 tables but 2 values of hotness");
}

}  // namespace
}  // namespace roundel::data
