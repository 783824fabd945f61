#include "data/dataset.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "data/crc32c.h"
#include "data/refuse.h"
#include "data/split_binary.h"
#include "data/synthetic.h"
#include "data/tfrecords.h"

namespace roundel::data {
namespace {

/// Leaves room to number every id of every sample in 64 bits.
constexpr std::size_t kMaxSyntheticSamples = std::size_t{1} << 47;

SpecUse spec_use_of(Format format) {
  if (format == Format::kSplitBinary) return SpecUse::kSplitBinary;
  return format == Format::kTfRecords ? SpecUse::kTfRecords : SpecUse::kSynthetic;
}

}  // namespace

Format parse_format(std::string_view name) {
  if (name == "tf_raw") return Format::kSplitBinary;
  if (name == "split_tfrecords") return Format::kTfRecords;
  if (name == "synthetic") return Format::kSynthetic;
  refuse("unknown data set type {}; choose tf_raw, split_tfrecords or synthetic", excerpt(name));
}

BatchReader::BatchReader(std::unique_ptr<Source> source, std::size_t numerical_features,
                         std::size_t batch_size, Selection selection)
    : source_(std::move(source)),
      numerical_features_(numerical_features),
      batch_size_(batch_size),
      selection_(std::move(selection)) {}

void BatchReader::read(std::size_t index, Batch& batch) {
  if (index >= batches()) refuse("there is no batch {}: the split has {}", index, batches());
  const std::size_t first = index * batch_size_;
  const auto in_split = [&](SampleRange range) {
    return SampleRange{.begin = first + range.begin, .count = range.count};
  };
  batch.index = index;
  batch.global_size = std::min(batch_size_, samples() - first);

  batch.id_samples = selection_.ids.of(batch.global_size);
  batch.features.resize(selection_.features.size());
  for (std::size_t i = 0; i < batch.features.size(); ++i) {
    source_->read_ids(selection_.features[i], in_split(batch.id_samples), batch.features[i]);
  }

  if (!selection_.dense) return;
  batch.dense_samples = selection_.dense->of(batch.global_size);
  batch.labels.resize(batch.dense_samples.count);
  source_->read_labels(in_split(batch.dense_samples), batch.labels);
  batch.numerical.resize(batch.dense_samples.count * numerical_features_);
  if (!batch.numerical.empty()) {
    source_->read_numerical(in_split(batch.dense_samples), batch.numerical);
  }
}

Dataset::Dataset(Format format, const std::filesystem::path& spec_file, SyntheticOptions synthetic)
    : format_(format),
      directory_(spec_file.parent_path()),
      spec_(load_feature_spec(spec_file, spec_use_of(format))),
      synthetic_(synthetic) {}

Dataset::Dataset(FeatureSpec spec, SyntheticOptions synthetic)
    : format_(Format::kSynthetic), spec_(std::move(spec)), synthetic_(synthetic) {}

std::vector<std::filesystem::path> Dataset::files() const {
  std::vector<std::filesystem::path> paths;
  for (const Split split : kSplits) {
    for (const Chunk& chunk : spec_.chunks(split)) paths.push_back(directory_ / chunk.file);
    if (format_ != Format::kTfRecords) continue;
    std::error_code ignored;  // Opening the split says what is wrong.
    for (const auto& entry :
         std::filesystem::recursive_directory_iterator(directory_ / name_of(split), ignored)) {
      if (entry.is_regular_file()) paths.push_back(entry.path());
    }
  }
  std::ranges::sort(paths);
  return paths;
}

std::unique_ptr<Source> Dataset::source(Split split, std::size_t batch_size) const {
  if (batch_size == 0) refuse("the batch size must be at least 1");
  if (format_ == Format::kSplitBinary) return open_split_binary(spec_, directory_, split);
  if (format_ == Format::kTfRecords) return open_tfrecords(spec_, directory_, split);
  const std::size_t batches =
      split == Split::kTrain ? synthetic_.train_batches : synthetic_.test_batches;
  if (batches > kMaxSyntheticSamples / batch_size) {
    refuse("{} batches of {} exceed the limit of {} synthetic samples", batches, batch_size,
           kMaxSyntheticSamples);
  }
  return open_synthetic(spec_, split, synthetic_.seed, batches * batch_size);
}

std::uint32_t Dataset::spot_checksum(Split split, std::size_t batch_size) const {
  constexpr std::size_t kSpotSamples = 256;
  Selection all{.features = std::vector<std::size_t>(spec_.categorical.size())};
  std::iota(all.features.begin(), all.features.end(), 0);
  BatchReader spots(source(split, batch_size), spec_.numerical.size(), kSpotSamples, all);
  if (spots.batches() == 0) return 0;
  std::string checksums;
  const auto add = [&](const auto& values) {
    checksums += std::to_string(
        crc32c({reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes()}));
  };
  Batch batch;
  for (const std::size_t index : {std::size_t{0}, spots.batches() / 2, spots.batches() - 1}) {
    spots.read(index, batch);
    add(batch.labels);
    add(batch.numerical);
    for (const Bags& bags : batch.features) {
      add(bags.ids);
      add(bags.offsets);
    }
  }
  return crc32c(checksums);
}

BatchReader Dataset::reader(Split split, std::size_t batch_size, Selection selection) const {
  for (const std::size_t feature : selection.features) {
    if (feature >= spec_.categorical.size()) refuse("there is no categorical feature {}", feature);
  }
  for (const Share& share : {selection.ids, selection.dense.value_or(Share{})}) {
    if (share.index >= share.count) refuse("there is no share {} of {}", share.index, share.count);
  }
  return {source(split, batch_size), spec_.numerical.size(), batch_size, std::move(selection)};
}

}  // namespace roundel::data
