#include "data/fuzz_targets.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include <fmt/core.h>

#include "cli/arguments.h"
#include "data/dataset.h"
#include "data/example.h"
#include "data/prepare/criteo_lines.h"
#include "data/prepare/csv.h"
#include "data/prepare/transcode.h"
#include "data/prepare/transcribe.h"
#include "data/random.h"
#include "data/record_files.h"
#include "data/table/rows.h"
#include "data/tfrecords.h"

namespace roundel::data {
namespace {

using namespace std::string_literals;

void require(bool condition, const char* what) {
  if (!condition) throw std::logic_error(what);
}

/// What was prepared must be readable to the end.
void read_back(const std::filesystem::path& directory) {
  const std::string failure = refusal([&] {
    const Dataset dataset(Format::kSplitBinary, directory / kSpecFile);
    Selection all;
    while (all.features.size() < dataset.spec().categorical.size()) {
      all.features.push_back(all.features.size());
    }
    Batch batch;
    for (const Split split : kSplits) dataset.reader(split, 1 << 20, all).read(0, batch);
  });
  require(failure == "(accepted)", failure.c_str());
}

void run_spec(const Scratch& /*scratch*/, const std::string& text) {
  const std::string written =
      format_feature_spec(parse_feature_spec(text, "spec", SpecUse::kSplitBinary));
  std::string again;
  refusal([&] {
    again = format_feature_spec(parse_feature_spec(written, "spec", SpecUse::kSplitBinary));
  });
  require(again == written, "a spec changed when it was written and read");
}

void run_flags(const Scratch& scratch, const std::string& text) {
  // It would name a file that is not the test's own.
  if (text.find("flagfile") != std::string::npos) return;
  bool on = false;
  std::int64_t count = 0;
  std::vector<double> rates;
  std::vector<std::string> names;
  cli::FlagSet flags("tool", "");
  flags.add("on", &on, "");
  flags.add("count", &count, "");
  flags.add("rates", &rates, "");
  flags.add("names", &names, "");
  const std::vector<std::string> arguments{"--flagfile", scratch.write("flags", text)};
  std::ignore = flags.parse(arguments);
}

void run_criteo(const Scratch& scratch, const std::string& text) {
  const std::filesystem::path path = scratch.write("day", text);
  ChunkReader reader({.path = path}, 500);
  std::string buffer;
  Block block;
  CriteoValues values;
  for (TextChunk chunk; !chunk.is_last;) {
    chunk = reader.next(buffer);
    // A copy of the exact size, so that the sanitizer sees a read past its end.
    const std::vector<char> exact(chunk.text.begin(), chunk.text.end());
    chunk.text = {exact.data(), exact.size()};
    parse_criteo_lines(path, {.logarithm = text.size() % 2 == 0}, chunk, block);
    for (std::size_t i = 0; i < kCriteoCategorical; ++i) {
      values.decode(block.rows, block.columns[i]);
      require(values.texts.empty() || values.texts.back().row < block.rows,
              "a row is out of range");
    }
  }
}

/// Where a text is cut into chunks must not change its records.
void run_records(const Scratch& /*scratch*/, const std::string& text) {
  const std::filesystem::path path = "table";
  const auto records = [&](std::string_view part, const Dialect& dialect) {
    std::string all;
    for (Records reader(part, dialect, path); reader.next(); all += '\1') {
      for (const std::string_view field : reader.fields().values()) all.append(field) += '\0';
    }
    return all;
  };
  for (const Dialect& dialect :
       {Dialect{.separator = ',', .width = 2},
        Dialect{.separator = '\t', .width = 2, .uses_quotes = true}, Dialect{.separator = ' '},
        Dialect{.separator = kNoSeparator, .width = 1},
        Dialect{.separator = ',', .quoting = Quoting::kBackslash, .width = 2}}) {
    std::string whole;
    if (refusal([&] { whole = records(text, dialect); }) != "(accepted)") continue;
    const std::size_t cut = cut_at_last_record(text.substr(0, text.size() * 2 / 3), dialect);
    std::string parts;
    refusal([&] {
      parts = records(text.substr(0, cut), dialect) + records(text.substr(cut), dialect);
    });
    require(parts == whole, "a cut changed the records");
  }
  records(text, {.quoting = Quoting::kPartial});  // Lets the caller count bad quoting.
}

void run_csv(const Scratch& scratch, const std::string& text) {
  const std::filesystem::path path = scratch.write("table", text);
  std::filesystem::remove_all(scratch / "csv");
  prepare_csv({.output = scratch / "csv", .chunk_bytes = 64},
              {.train = path, .test = path, .label = text.starts_with('#') ? "y" : "2"});
  read_back(scratch / "csv");
}

void run_transcode(const Scratch& scratch, const std::string& text) {
  scratch.write("ids", text);
  std::filesystem::remove_all(scratch / "transcoded");
  const std::filesystem::path spec = scratch.write("spec", R"(
feature_spec: {a: {cardinality: auto}, x: {}, y: {}}
channel_spec: {categorical: [a], numerical: [x], label: [y]}
source_spec: {train: &chunks [{type: csv, features: [a, x, y], files: [ids]}], test: *chunks})");
  transcode({.output = scratch / "transcoded", .chunk_bytes = 64}, spec, std::string(kSpecFile));
  read_back(scratch / "transcoded");
}

/// The input is a multi-hot record's payload, framed correctly so that it gets past the checksum.
void run_example(const Scratch& scratch, const std::string& payload) {
  if (!std::filesystem::exists(scratch / "records")) {
    transcribe({.output = scratch / "records"}, {.command = "test", .options = "", .inputs = {}},
               {synthetic_spec({100}, {2}, {1}, 0), {.train_batches = 1, .test_batches = 0}},
               {.batch_size = 3, .record_size = 3});
  }
  OutputFile file(scratch / "records/train/categorical_0/data_0.tfrecords");
  write_record(file, payload);
  static const FeatureSpec spec = synthetic_spec({100}, {2}, {1}, 0);
  Bags bags;
  open_tfrecords(spec, scratch / "records", Split::kTrain)
      ->read_ids(0, {.begin = 1, .count = 2}, bags);
  require(
      std::ranges::is_sorted(bags.offsets) && std::cmp_equal(bags.offsets.at(2), bags.ids.size()),
      "the offsets do not fit the ids");
}

void run_framing(const Scratch& scratch, const std::string& bytes) {
  scratch.write(record_file_name(0), bytes);
  RecordFiles files(scratch / "");
  for (std::size_t record = 0; record < files.size(); ++record) files.read(record);
}

std::string gzip(std::string_view text) {
  const Scratch scratch;
  gzFile file = gzopen((scratch / "file").c_str(), "wb");
  gzfwrite(&text.front(), 1, text.size(), file);
  gzclose(file);
  return contents(scratch / "file");
}

std::string utf16(std::string_view ascii) {
  std::string bytes = "\xff\xfe";
  for (const char letter : ascii) bytes += {letter, '\0'};
  return bytes;
}

std::string sample_example() {
  const auto tensor = [](const std::array<std::int32_t, 4>& values) {
    return format_tensor(TensorType::kInt32, {4},
                         {reinterpret_cast<const char*>(values.data()), 16});
  };
  return format_example("data", format_string_pair(tensor({5, 99, 0, 7}), tensor({0, 1, 1, 4})));
}

std::string sample_framing() {
  const Scratch scratch;
  OutputFile file(scratch / "file");
  for (const char* payload : {"first", "", "the third record"}) write_record(file, payload);
  return contents(scratch / "file");
}

}  // namespace

std::string sample_criteo(std::size_t rows, std::uint64_t seed) {
  std::string text;
  for (std::size_t i = 0; i < rows * kCriteoFields; ++i) {
    const std::size_t field = i % kCriteoFields;
    const std::size_t value = random_below(30, seed, i);
    if (field == 0) {
      text += std::to_string(value % 2);
    } else if (value > 2 && field <= kCriteoNumerical) {
      text += std::to_string(static_cast<int>(value * value * value) - 30);
    } else if (value > 2) {
      text += value == 3 ? "other" : fmt::format("{:08x}", (value - 4) * 0x9e3779b);
    }
    text += field + 1 == kCriteoFields ? '\n' : '\t';
  }
  return text;
}

std::vector<FuzzTarget> fuzz_targets() {
  const std::string table = "a,1.5,yes\n\"b, \"\"c\"\"\nd\",,no\r\n\n ? , -2e3 ,no\né,4,yes.\n";
  const std::string flags =
      "# Note\n--on\n--count\n0x1f\n--rates=1e-3, 2\n--names=a,\"b,c\"\n"
      "--undefok=old\n--noold\n";
  const std::string day = sample_criteo(4, 0);
  return {
      {.name = "spec", .run = run_spec, .seeds = {std::string(kSampleSpec)}},
      {.name = "flags", .run = run_flags, .seeds = {flags, utf16(flags)}},
      {.name = "criteo", .run = run_criteo, .seeds = {day, gzip(day) + gzip(day), utf16(day)}},
      {.name = "records",
       .run = run_records,
       .seeds = {"\"a\"\n\"b\"\"\nc\"\n 5\" d, e\tf\n\"g\" h\n",
                 "\"a\\\"\nb\",1\n\"c,2\nd,3\n4\",5\n\"e\"\"\",6\n"}},
      {.name = "csv",
       .run = run_csv,
       .seeds = {table, "# Title\nname;size;y;\nk;1.234,5 €;1;\nl;(7);0;\nm;3%;0;\n"s}},
      {.name = "transcode", .run = run_transcode, .seeds = {"a,x,y\n3,0.5,1\n200,-6e4,0\n"}},
      {.name = "example", .run = run_example, .seeds = {sample_example()}},
      {.name = "framing", .run = run_framing, .seeds = {sample_framing()}},
  };
}

}  // namespace roundel::data
