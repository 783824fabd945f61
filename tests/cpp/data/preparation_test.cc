#include <algorithm>
#include <numeric>
#include <sstream>

#include <gtest/gtest.h>

#include "data/dataset.h"
#include "data/encoding/row_encoder.h"
#include "data/fuzz_targets.h"
#include "data/prepare/column_writer.h"
#include "data/prepare/criteo.h"
#include "data/prepare/csv.h"
#include "data/support.h"
#include "data/table/cells.h"

namespace roundel::data {
namespace {

const std::filesystem::path& fixtures() {
  static const std::filesystem::path path = FIXTURES;
  return path;
}

CsvOptions shop_options() {
  return {.train = fixtures() / "shop.csv",
          .test = fixtures() / "shop.csv",
          .label = "bought",
          .seed = std::nullopt};
}

TEST(PreparedData, OfVersion1IsRead) {
  const Dataset dataset(Format::kSplitBinary, fixtures() / "version_1/feature_spec.yaml");
  Batch batch;
  dataset.reader(Split::kTest, 100, {.features = {0}}).read(0, batch);
  EXPECT_EQ(batch.labels, (std::vector<float>{1, 0, 0, 1, 0}));
  EXPECT_EQ(batch.features[0].ids, (std::vector<std::int32_t>{1, 3, 1, 0, 2}));
  // The prices are 10, 20, missing, 30 and 20: symmetric about their median.
  EXPECT_EQ(batch.numerical, (std::vector<float>{-1.4140625F, 0, 0, 1.4140625F, 0}));
}

TEST(PreparedData, OfVersion1MeansWhatAnyThreadsAndChunksWrite) {
  const Scratch scratch;
  const Preparation old = load_preparation(fixtures() / "version_1");
  EXPECT_FALSE(old.keeps_order);
  auto expected = tree(fixtures() / "version_1");
  expected.erase("preparation.yaml");
  for (const std::size_t chunk_bytes : {1, 7, 1000}) {
    prepare_csv(
        {.output = scratch / "d", .threads = 1 + chunk_bytes % 4, .chunk_bytes = chunk_bytes},
        shop_options());
    auto written = tree(scratch / "d");
    written.erase("preparation.yaml");
    EXPECT_EQ(written, expected) << chunk_bytes;
    const Preparation now = load_preparation(scratch / "d");
    EXPECT_TRUE(now.keeps_order);
    EXPECT_EQ(now.fingerprint(), old.fingerprint());
  }
}

TEST(Preparation, OfVersion2IsRead) {
  const Preparation stored = load_preparation(fixtures() / "version_2");
  EXPECT_EQ(stored.difference(load_preparation(fixtures() / "version_1")), std::nullopt);
  EXPECT_EQ(stored.separator, ',');
  stored.verify();
}

TEST(Preparation, NamesADifferenceAndDamage) {
  const Scratch scratch;
  prepare_csv({.output = scratch / "d"}, shop_options());
  const Preparation ours = load_preparation(scratch / "d");
  Preparation other = ours;
  other.columns[1].normalization.mean += 1e-9;
  EXPECT_EQ(ours.difference(other), "the column 'price' has other statistics");
  ++other.columns[0].vocabulary.crc32c;
  EXPECT_EQ(ours.difference(other), "the column 'city' has other ids");
  EXPECT_NE(ours.fingerprint(), other.fingerprint());

  scratch.write("d/vocabularies/cat_0.txt", "a\nb\nc\n");
  EXPECT_REFUSED(ours.verify(), "cat_0.txt' is damaged");
  std::string text = contents(scratch / "d/preparation.yaml");
  scratch.write("d/preparation.yaml", text.replace(text.find("centre: 2"), 9, "centre: 3"));
  EXPECT_REFUSED(find_preparation(scratch / "d"), "preparation.yaml' is damaged");
}

/// The first `samples` rows of a file, through a RowEncoder and as in the test split of `data`.
void expect_rows_as_prepared(const Preparation& preparation, const std::filesystem::path& file,
                             const std::filesystem::path& data, bool has_labels) {
  const Dataset dataset(Format::kSplitBinary, data / "feature_spec.yaml");
  std::vector<std::size_t> features(dataset.spec().categorical.size());
  std::iota(features.begin(), features.end(), 0);
  Batch batch;
  dataset.reader(Split::kTest, 100, {.features = features}).read(0, batch);

  const TableLayout layout = detect_layout_like(preparation, file, {});
  const RowEncoder encoder(preparation, layout);
  std::vector<float> numerical;
  std::size_t row = 0;
  for_each_first_row(layout, [&](RowEncoder::Cells cells, std::size_t line) {
    if (row == batch.labels.size()) return;
    std::vector<float> values(dataset.spec().numerical.size());
    encoder.encode_numbers(cells, line, values);
    numerical.insert(numerical.end(), values.begin(), values.end());
    std::vector<std::int32_t> ids(features.size());
    encoder.encode_ids(cells, line, ids);
    for (const std::size_t i : features) EXPECT_EQ(ids[i], batch.features[i].ids[row]) << line;
    EXPECT_EQ(encoder.label(cells, line).value_or(-1), has_labels ? batch.labels[row] : -1);
    ++row;
  });
  EXPECT_EQ(numerical, batch.numerical);
}

TEST(RowEncoder, GivesATablesRowsAsVersion1StoredThem) {
  const Scratch scratch;
  const std::filesystem::path data = fixtures() / "version_1";
  const Preparation preparation = load_preparation(data);
  expect_rows_as_prepared(preparation, fixtures() / "shop.csv", data, true);
  const char* const reordered =
      "price;day;city\n10,0;1;Oslo\n20,0;1;\"two\nlines\"\n;2;Oslo\n30,0;2;?\n20,0;3;Bern, "
      "\"old\"\n";
  const char* const nameless =
      "Oslo,10\n\"two\nlines\",20\nOslo,\n?,30\n\"Bern, \"\"old\"\"\",20\n";
  for (const char* text : {reordered, nameless}) {
    expect_rows_as_prepared(preparation, scratch.write("new.csv", text), data, false);
  }
}

TEST(RowEncoder, GivesCriteosLinesAsTheyArePreparedWithOrWithoutLabels) {
  const Scratch scratch;
  const std::filesystem::path clicks = fixtures() / "clicks.txt";
  prepare_criteo({.output = scratch / "d"},
                 {.files = {clicks, clicks}, .frequency_threshold = {"2"}});
  const Preparation old = load_preparation(fixtures() / "version_1_criteo");
  EXPECT_EQ(old.fingerprint(), load_preparation(scratch / "d").fingerprint());
  expect_rows_as_prepared(old, clicks, scratch / "d", true);
  std::string unlabelled;
  std::istringstream lines(contents(clicks));
  for (std::string line; std::getline(lines, line);) unlabelled += line.substr(2) + '\n';
  expect_rows_as_prepared(old, scratch.write("test.txt", unlabelled), scratch / "d", false);
}

TEST(Criteo, ResumesPastScratchFilesThatAPowerCutDamaged) {
  const Scratch scratch;
  const CriteoOptions options{
      .files = {scratch.write("0", sample_criteo(150, 0)), scratch.write("1", sample_criteo(50, 1)),
                scratch.write("2", sample_criteo(31, 2))},
      .frequency_threshold = {"2"}};
  prepare_criteo({.output = scratch / "whole"}, options);

  Job job{.output = scratch / "resumed", .threads = 4, .chunk_bytes = 1000};
  job.report = [](std::string_view line) {
    if (line.starts_with("Parsed")) throw Error("interrupted");
  };
  for (const std::string name : {"blocks", "journal", "blocks"}) {
    EXPECT_THROW(prepare_criteo(job, options), Error);
    const std::string file = "resumed/.roundel-unfinished/" + name + ".scratch";
    std::string bytes = contents(scratch / file);
    bytes.replace(bytes.size() / 3, 50, 50, '\0');
    scratch.write(file, bytes.substr(0, bytes.size() - 51));
  }
  std::string said;
  job.report = [&](std::string_view line) { said += line; };
  prepare_criteo(job, options);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "rows were parsed already", said);
  EXPECT_TRUE(tree(scratch / "resumed") == tree(scratch / "whole"));
}

TEST(Shuffle, MovesEveryRowAnywhereAndKeepsColumnsAligned) {
  constexpr std::size_t kRows = 200000;
  const Scratch scratch;
  const Shuffle shuffle(kRows, 3);
  ASSERT_GT(shuffle.stretches(), 2);
  std::vector<std::int32_t> rows(kRows);
  std::iota(rows.begin(), rows.end(), 0);
  for (const std::size_t width : {1, 4}) {
    ColumnWriter writer(scratch / std::to_string(width), width, &shuffle);
    writer.append_ids(std::span(rows).first(width));
    writer.append_ids(std::span(rows).subspan(width));
    writer.finish();
  }
  InputFile(scratch / "4").read_at(0, std::as_writable_bytes(std::span(rows)));
  EXPECT_TRUE(std::ranges::equal(rows, contents(scratch / "1"), {},
                                 [](std::int32_t row) { return static_cast<char>(row); }));
  std::array<int, 100> moves{};  // From each tenth of the file to each.
  std::vector<bool> seen(kRows);
  for (std::size_t i = 0; i < kRows; ++i) {
    const auto origin = static_cast<std::size_t>(rows[i]);
    seen.at(origin) = true;
    ++moves[10 * (10 * origin / kRows) + 10 * i / kRows];
  }
  EXPECT_EQ(std::ranges::count(seen, false), 0);
  for (const int count : moves) EXPECT_NEAR(count, 2000, 200);
}

TEST(Cells, HoldNumbersAsSpreadsheetsWriteThem) {
  for (const char* cell : {"-1234.5", "-1,234.50", "−1 234.5", "(1,234.5)", "-$1,234.5", "$-1234.5",
                           "-1'234.5", "-123450%", "1234.5-", "-1.2345E+03"}) {
    EXPECT_EQ(parse_number(cell, '.'), -1234.5) << cell;
  }
  for (const char* cell : {"1234,5", "1.234,5 €", "+1\u00a0234,50", "1,2345e3"}) {
    EXPECT_EQ(parse_number(cell, ','), 1234.5) << cell;
  }
  EXPECT_EQ(parse_number("12,34,567", '.'), 1234567);
  for (const char* cell : {"1,5", "0,123", "1,2345", "1.2.3", "1-2", "2024-01-02", "0x10", "inf",
                           "1e999", "--1", "$", "12 34", "11th", "1 e5"}) {
    EXPECT_FALSE(parse_number(cell, '.').has_value()) << cell;
  }
  EXPECT_FALSE(parse_number("1.5", ',').has_value());
}

}  // namespace
}  // namespace roundel::data
