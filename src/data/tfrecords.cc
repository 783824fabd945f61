#include "data/tfrecords.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "core/text.h"
#include "data/record_files.h"
#include "data/refuse.h"
#include "data/values.h"
#include "data/yaml.h"

namespace roundel::data {
namespace {

constexpr std::int64_t kMaxInt32 = std::numeric_limits<std::int32_t>::max();

/// Checks a format.json against what the spec implies, and takes from it what it may choose.
RecordFormat read_format(const std::filesystem::path& file, RecordFormat format) {
  const YamlDocument json(file);
  const auto member = [&](std::string_view key) -> const YamlNode& {
    return json.member(json.root(), key, "the format");
  };
  const auto expect = [&](std::string_view key, std::string_view value) {
    const YamlNode& node = member(key);
    if (lower_case(json.text(node, key)) == value) return;
    json.refuse_at(
        node, fmt::format("{} is {}, but the spec calls for {}", key, excerpt(node.text), value));
  };
  expect("format", "tfrecords");
  expect("dtype", format.dtype);
  expect("num_features", std::to_string(format.values_per_sample));
  expect("multihot", format.multi_hot ? "true" : "false");
  format.key = json.text(member("feature_name"), "feature_name");
  return format;
}

/// One record, decoded.
struct Piece {
  std::size_t samples = 0;
  std::string_view values;
  /// Empty unless multi-hot.
  std::string_view offsets;

  /// Where a sample's ids begin in `values`.
  [[nodiscard]] std::size_t offset(std::size_t sample) const {
    return offsets.empty() ? sample : load<std::uint32_t>(&offsets[4 * sample]);
  }
  [[nodiscard]] const std::byte* bytes(std::size_t first) const {
    return std::as_bytes(std::span(values)).data() + first;
  }
};

Piece decode(std::string_view payload, const RecordFormat& format) {
  const std::string_view tensor = parse_example(payload, format.key);
  Piece piece;
  if (!format.multi_hot) {
    piece.values = parse_tensor(tensor, format.type);
    const std::size_t count = piece.values.size() / format.value_bytes;
    if (count % format.values_per_sample != 0) {
      refuse("{} values do not make samples of {}", count, format.values_per_sample);
    }
    piece.samples = count / format.values_per_sample;
    return piece;
  }
  const auto [ids, offsets] = parse_string_pair(tensor);
  piece.values = parse_tensor(ids, TensorType::kInt32);
  piece.offsets = parse_tensor(offsets, TensorType::kInt32);
  if (piece.offsets.empty()) refuse("the multi-hot tensor has no offsets");
  piece.samples = piece.offsets.size() / 4 - 1;
  if (piece.offset(0) != 0 || piece.offset(piece.samples) != piece.values.size() / 4) {
    refuse("the offsets run from {} to {}, but there are {} ids", piece.offset(0),
           piece.offset(piece.samples), piece.values.size() / 4);
  }
  for (std::size_t i = 0; i < piece.samples; ++i) {
    if (piece.offset(i) > piece.offset(i + 1)) refuse("the offsets fall after sample {}", i);
  }
  return piece;
}

/// One directory, with the record that was read last.
class Column {
 public:
  Column(const std::filesystem::path& split, const RecordFormat& expected)
      : directory_(split / expected.directory),
        format_(read_format(directory_ / kFormatFile, expected)),
        files_(directory_) {}

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }
  [[nodiscard]] const RecordFormat& format() const { return format_; }
  [[nodiscard]] const RecordFiles& files() const { return files_; }

  const Piece& piece(std::size_t record) {
    if (record_ == record) return piece_;
    record_.reset();
    const std::string_view payload = files_.read(record);
    try {
      piece_ = decode(payload, format_);
    } catch (const UsageError& error) {
      refuse("{}: {}", files_.locate(record), error.what());
    }
    record_ = record;
    return piece_;
  }

 private:
  std::filesystem::path directory_;
  RecordFormat format_;
  RecordFiles files_;
  std::optional<std::size_t> record_;
  Piece piece_;
};

class TfRecordSource final : public Source {
 public:
  TfRecordSource(const FeatureSpec& spec, const std::filesystem::path& split)
      : features_(spec.categorical) {
    const YamlDocument length(split / kLengthFile);
    // Some writers store -1 for "all there are".
    const std::int64_t batches = length.integer(length.root(), "the length", -1, kMaxInt32);
    columns_.reserve(features_.size() + 2);
    for (std::size_t i = 0; i < features_.size(); ++i) {
      columns_.emplace_back(split, RecordFormat::categorical(i, features_[i].hotness > 1));
    }
    if (!spec.numerical.empty()) {
      columns_.emplace_back(split, RecordFormat::numerical(spec.numerical.size()));
    }
    columns_.emplace_back(split, RecordFormat::labels());

    auto records = static_cast<std::size_t>(std::max<std::int64_t>(batches, 0));
    if (batches < 0) {
      for (const Column& column : columns_) records = std::max(records, column.files().size());
    }
    for (const Column& column : columns_) {
      if (column.files().size() >= records) continue;
      refuse("{} is truncated: it ends after {} batches, but the split has {}",
             quote_path(column.directory()), column.files().size(), records);
    }
    if (records > 0) measure(records);
  }

  [[nodiscard]] std::size_t samples() const override { return samples_; }

  void read_ids(std::size_t feature, SampleRange range, Bags& bags) override {
    bags.ids.clear();
    bags.offsets.assign(1, 0);
    visit(columns_[feature], range, [&](const Piece& piece, SampleRange part) {
      const std::size_t first = piece.offset(part.begin);
      const std::size_t before = bags.ids.size();
      const std::size_t total = before + piece.offset(part.begin + part.count) - first;
      if (total > kMaxInt32) refuse("a batch holds more than {} ids of one feature", kMaxInt32);
      // Headroom, so that batches of varying length soon stop reallocating.
      if (total > bags.ids.capacity()) bags.ids.reserve(total + total / 4);
      bags.ids.resize(total);
      for (std::size_t i = 1; i <= part.count; ++i) {
        bags.offsets.push_back(
            static_cast<std::int32_t>(before + piece.offset(part.begin + i) - first));
      }
      std::optional<BadValue> bad = decode_ids(piece.bytes(4 * first), 4, features_.at(feature),
                                               std::span(bags.ids).subspan(before));
      if (bad) bad->position += first;
      return bad;
    });
  }

  void read_numerical(SampleRange range, std::span<float> values) override {
    read_dense(columns_[features_.size()], range, values, decode_numerical);
  }

  void read_labels(SampleRange range, std::span<float> labels) override {
    read_dense(columns_.back(), range, labels, decode_labels);
  }

 private:
  /// The labels say how long the records are: all alike, but for a shorter last one.
  void measure(std::size_t records) {
    Column& labels = columns_.back();
    record_samples_ = labels.piece(0).samples;
    const std::size_t last = labels.piece(records - 1).samples;
    if (last == 0 || last > record_samples_) {
      refuse("{}: the last batch has {} samples, but the first has {}",
             labels.files().locate(records - 1), last, record_samples_);
    }
    samples_ = (records - 1) * record_samples_ + last;
  }

  /// Calls `read` on each record's part of the range.
  template <typename Read>
  void visit(Column& column, SampleRange range, Read read) {
    while (range.count > 0) {
      const std::size_t record = range.begin / record_samples_;
      const Piece& piece = column.piece(record);
      const std::size_t expected = std::min(record_samples_, samples_ - record * record_samples_);
      if (piece.samples != expected) {
        refuse("{}: the batch has {} samples, but should have {}", column.files().locate(record),
               piece.samples, expected);
      }
      const std::size_t begin = range.begin % record_samples_;
      const SampleRange part{.begin = begin, .count = std::min(range.count, expected - begin)};
      if (const std::optional<BadValue> bad = read(piece, part)) {
        refuse("{}, value {}: {}", column.files().locate(record), bad->position, bad->cause);
      }
      range = {.begin = range.begin + part.count, .count = range.count - part.count};
    }
  }

  void read_dense(Column& column, SampleRange range, std::span<float> values,
                  decltype(decode_labels) decoder) {
    const std::size_t width = column.format().values_per_sample;
    visit(column, range, [&](const Piece& piece, SampleRange part) {
      const std::size_t first = part.begin * width;
      std::optional<BadValue> bad = decoder(piece.bytes(first * column.format().value_bytes),
                                            values.first(part.count * width));
      values = values.subspan(part.count * width);
      if (bad) bad->position += first;
      return bad;
    });
  }

  std::vector<CategoricalFeature> features_;
  /// The categorical features, the numerical ones if there are any, and the labels.
  std::vector<Column> columns_;
  std::size_t record_samples_ = 1;
  std::size_t samples_ = 0;
};

}  // namespace

RecordFormat RecordFormat::labels() {
  return {.directory = "label", .type = TensorType::kInt8, .dtype = "int8", .value_bytes = 1};
}

RecordFormat RecordFormat::numerical(std::size_t features) {
  return {.directory = "numerical",
          .type = TensorType::kHalf,
          .dtype = "float16",
          .value_bytes = kHalfBytes,
          .values_per_sample = features};
}

RecordFormat RecordFormat::categorical(std::size_t feature, bool multi_hot) {
  return {.directory = fmt::format("categorical_{}", feature),
          .type = TensorType::kInt32,
          .dtype = "int32",
          .value_bytes = 4,
          .multi_hot = multi_hot};
}

std::string RecordFormat::to_json(std::size_t batches) const {
  return fmt::format(R"({{"format": "tfrecords", "dtype": "{}", "multihot": {}, )"
                     R"("feature_name": "{}", "num_features": {}, "batches_per_file": {}}})"
                     "\n",
                     dtype, multi_hot, key, values_per_sample, batches);
}

std::unique_ptr<Source> open_tfrecords(const FeatureSpec& spec,
                                       const std::filesystem::path& directory, Split split) {
  return std::make_unique<TfRecordSource>(spec, directory / name_of(split));
}

}  // namespace roundel::data
