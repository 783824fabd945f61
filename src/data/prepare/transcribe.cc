#include "data/prepare/transcribe.h"

#include <algorithm>
#include <utility>

#include "data/prepare/column_writer.h"
#include "data/record_files.h"
#include "data/refuse.h"
#include "data/split_binary.h"
#include "data/tfrecords.h"
#include "data/values.h"

namespace roundel::data {
namespace {

namespace fs = std::filesystem;

template <typename T>
std::string_view bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

/// Reads one column in the bytes that TFRecords store. The columns are the categorical features,
/// the labels, and the numerical features.
class ColumnReader {
 public:
  ColumnReader(Source& source, const FeatureSpec& spec, std::size_t column)
      : source_(source), spec_(spec), column_(column) {}

  [[nodiscard]] bool is_categorical() const { return column_ < spec_.categorical.size(); }
  [[nodiscard]] bool is_label() const { return column_ == spec_.categorical.size(); }
  /// After a read of a categorical column.
  [[nodiscard]] const Bags& bags() const { return bags_; }

  [[nodiscard]] RecordFormat format() const {
    if (is_label()) return RecordFormat::labels();
    if (!is_categorical()) return RecordFormat::numerical(spec_.numerical.size());
    return RecordFormat::categorical(column_, spec_.categorical[column_].hotness > 1);
  }

  std::string_view read(SampleRange range) {
    if (is_categorical()) {
      source_.read_ids(column_, range, bags_);
      return bytes_of(bags_.ids);
    }
    if (is_label()) {
      values_.resize(range.count);
      source_.read_labels(range, values_);
      bytes_.resize(values_.size());
      std::ranges::transform(values_, bytes_.begin(),
                             [](float label) { return label == 0 ? std::byte{0} : std::byte{1}; });
    } else {
      values_.resize(range.count * spec_.numerical.size());
      source_.read_numerical(range, values_);
      bytes_.resize(values_.size() * kHalfBytes);
      encode_numerical(values_, bytes_.data());
    }
    return bytes_of(bytes_);
  }

 private:
  Source& source_;
  const FeatureSpec& spec_;
  std::size_t column_;
  Bags bags_;
  std::vector<float> values_;
  std::vector<std::byte> bytes_;
};

template <typename Visit>
void for_each_range(std::size_t samples, std::size_t size, Visit visit) {
  for (std::size_t begin = 0; begin < samples; begin += size) {
    visit(SampleRange{.begin = begin, .count = std::min(size, samples - begin)});
  }
}

void write_small_file(const fs::path& path, std::string_view text) {
  OutputFile file(path);
  file.write(text);
  file.sync();
}

class TranscribeRun {
 public:
  TranscribeRun(const Workspace& workspace, const Dataset& dataset,
                const TranscribeOptions& options)
      : workspace_(workspace), dataset_(dataset), spec_(dataset.spec()), options_(options) {}

  [[nodiscard]] Prepared run() const {
    const std::size_t train = write_split(Split::kTrain);
    const std::size_t test = write_split(Split::kTest);
    workspace_.job().report(
        fmt::format("Converted {} samples for training and {} for testing.", train, test));
    FeatureSpec spec = spec_;
    spec.sources = {};
    for (CategoricalFeature& feature : spec.categorical) feature.id_bytes = 4;
    if (options_.format == Format::kSplitBinary) spec = with_default_layout(std::move(spec));
    return {.spec = std::move(spec),
            .details = fmt::format("rows: {{train: {}, test: {}}}\n{}", train, test,
                                   options_.preparation ? options_.preparation->to_yaml() : "")};
  }

 private:
  [[nodiscard]] std::size_t write_split(Split split) const {
    const Job& job = workspace_.job();
    std::vector<std::unique_ptr<Source>> sources(job.threads);
    sources[0] = dataset_.source(split, options_.batch_size);
    std::size_t samples = sources[0]->samples();
    const std::optional<std::size_t> limit = options_.max_batches[static_cast<std::size_t>(split)];
    if (limit && *limit < divide_up(samples, options_.batch_size)) {
      samples = *limit * options_.batch_size;
    }

    const fs::path directory = name_of(split);
    const std::size_t columns = spec_.categorical.size() + (spec_.numerical.empty() ? 1 : 2);
    parallel_for(job.threads, columns, [&](std::size_t task, std::size_t worker) {
      const std::size_t column = columns - 1 - task;  // The numerical one is the longest.
      workspace_.once(fmt::format("{}-{}", name_of(split), column), [&] {
        if (!sources[worker]) sources[worker] = dataset_.source(split, options_.batch_size);
        ColumnReader reader(*sources[worker], spec_, column);
        if (options_.format == Format::kTfRecords) {
          write_records(reader, directory, samples);
        } else {
          write_array(reader, column, directory, samples);
        }
        return Workspace::Notes();
      });
    });
    if (options_.format == Format::kTfRecords) {
      write_small_file(workspace_.staged(directory / kLengthFile),
                       std::to_string(divide_up(samples, options_.record_size)));
    }
    return samples;
  }

  void write_records(ColumnReader& reader, const fs::path& split, std::size_t samples) const {
    const RecordFormat format = reader.format();
    OutputFile file(workspace_.staged(split / format.directory / record_file_name(0)));
    for_each_range(samples, options_.record_size, [&](SampleRange range) {
      const std::string_view values = reader.read(range);
      const Bags& bags = reader.bags();
      const std::string tensor =
          format.multi_hot
              ? format_string_pair(
                    format_tensor(format.type, {bags.ids.size()}, values),
                    format_tensor(format.type, {bags.offsets.size()}, bytes_of(bags.offsets)))
              : format_tensor(format.type, {range.count, format.values_per_sample}, values);
      write_record(file, format_example(format.key, tensor));
    });
    file.sync();
    write_small_file(workspace_.staged(split / format.directory / kFormatFile),
                     format.to_json(divide_up(samples, options_.record_size)));
  }

  void write_array(ColumnReader& reader, std::size_t column, const fs::path& split,
                   std::size_t samples) const {
    const RecordFormat format = reader.format();
    std::string name(reader.is_label() ? kLabelFile : kNumericalFile);
    std::size_t row_bytes = format.value_bytes * format.values_per_sample;
    if (reader.is_categorical()) {
      name = categorical_file(column);
      row_bytes = id_bytes_for(spec_.categorical[column].cardinality);
    }
    ColumnWriter writer(workspace_.staged(split / name), row_bytes);
    for_each_range(samples, divide_up(std::size_t{1} << 20, row_bytes), [&](SampleRange range) {
      const std::string_view values = reader.read(range);
      if (reader.is_categorical()) {
        writer.append_ids(reader.bags().ids);
      } else {
        writer.append(std::as_bytes(std::span(values)));
      }
    });
    writer.finish();
  }

  const Workspace& workspace_;
  const Dataset& dataset_;
  const FeatureSpec& spec_;
  const TranscribeOptions& options_;
};

}  // namespace

void transcribe(const Job& job, Recipe recipe, const Dataset& source,
                const TranscribeOptions& options) {
  for (const CategoricalFeature& feature : source.spec().categorical) {
    if (feature.hotness == 1 || options.format == Format::kTfRecords) continue;
    refuse("{} is multi-hot, but tf_raw holds one id per sample; write split_tfrecords",
           excerpt(feature.name));
  }
  recipe.options += fmt::format("\n{} {} {} {} {}\n{}", static_cast<int>(options.format),
                                options.batch_size, options.max_batches[0].value_or(SIZE_MAX),
                                options.max_batches[1].value_or(SIZE_MAX), options.record_size,
                                format_feature_spec(source.spec()));
  if (options.preparation) recipe.options += options.preparation->to_yaml();
  const std::vector<fs::path> files = source.files();
  recipe.inputs.insert(recipe.inputs.end(), files.begin(), files.end());
  prepare(job, recipe, [&](const Workspace& workspace) {
    if (options.preparation) workspace.stage_vocabularies(*options.preparation);
    return TranscribeRun(workspace, source, options).run();
  });
}

}  // namespace roundel::data
