#include "data/split_binary.h"

#include <map>
#include <optional>
#include <utility>

#include "data/refuse.h"
#include "data/values.h"
#include "os/file.h"

namespace roundel::data {
namespace {

/// A run has several sources, and may be allowed only 1024 descriptors. One with more files than
/// this opens them for each read.
constexpr std::size_t kMaxOpenFiles = 128;

class SplitBinarySource final : public Source {
 public:
  SplitBinarySource(const FeatureSpec& spec, const std::filesystem::path& directory, Split split)
      : features_(spec.categorical) {
    std::map<std::string_view, std::filesystem::path> paths;
    for (const Chunk& chunk : spec.chunks(split)) paths[chunk.features[0]] = directory / chunk.file;

    labels_ = {.path = paths.at(spec.label), .sample_bytes = 1};
    samples_ = InputFile(labels_.path).size();
    if (!spec.numerical.empty()) {
      numerical_ = checked(paths.at(spec.numerical[0]), kHalfBytes * spec.numerical.size());
    }
    for (const CategoricalFeature& feature : features_) {
      ids_.push_back(checked(paths.at(feature.name), feature.id_bytes));
    }
  }

  [[nodiscard]] std::size_t samples() const override { return samples_; }

  void read_ids(std::size_t feature, SampleRange range, Bags& bags) override {
    Array& array = ids_.at(feature);
    bags.resize_evenly(range.count, 1);
    check(decode_ids(read(array, range), array.sample_bytes, features_[feature], bags.ids), array,
          range, array.sample_bytes);
  }

  void read_numerical(SampleRange range, std::span<float> values) override {
    check(decode_numerical(read(numerical_, range), values), numerical_, range, kHalfBytes);
  }

  void read_labels(SampleRange range, std::span<float> labels) override {
    check(decode_labels(read(labels_, range), labels), labels_, range, 1);
  }

 private:
  struct Array {
    std::filesystem::path path;
    std::size_t sample_bytes = 0;
    /// Opened when first read: a rank needs few of them, and descriptors are limited.
    std::optional<InputFile> file{};
  };

  [[nodiscard]] Array checked(const std::filesystem::path& path, std::size_t sample_bytes) const {
    const std::uint64_t size = InputFile(path).size();
    if (size != samples_ * sample_bytes) {
      refuse(
          "{} ends at byte {}, but the {} labels in {} call for {} bytes, {} a sample: one of the "
          "two is truncated, or the spec is wrong",
          quote_path(path), size, samples_, quote_path(labels_.path), samples_ * sample_bytes,
          sample_bytes);
    }
    return {.path = path, .sample_bytes = sample_bytes};
  }

  const std::byte* read(Array& array, SampleRange range) {
    const std::size_t size = range.count * array.sample_bytes;
    if (buffer_.size() < size) buffer_.resize(size);
    const InputFile& file = array.file ? *array.file : array.file.emplace(array.path);
    file.read_at(range.begin * array.sample_bytes, std::span(buffer_).first(size));
    if (ids_.size() > kMaxOpenFiles) array.file.reset();
    return buffer_.data();
  }

  static void check(const std::optional<BadValue>& bad, const Array& array, SampleRange range,
                    std::size_t value_bytes) {
    if (!bad) return;
    const std::size_t byte = range.begin * array.sample_bytes + bad->position * value_bytes;
    refuse("{}, sample {} (byte {}): {}", quote_path(array.path), byte / array.sample_bytes, byte,
           bad->cause);
  }

  std::vector<CategoricalFeature> features_;
  std::size_t samples_ = 0;
  Array labels_;
  Array numerical_;
  std::vector<Array> ids_;
  std::vector<std::byte> buffer_;
};

}  // namespace

std::unique_ptr<Source> open_split_binary(const FeatureSpec& spec,
                                          const std::filesystem::path& directory, Split split) {
  return std::make_unique<SplitBinarySource>(spec, directory, split);
}

std::string categorical_file(std::size_t feature) { return fmt::format("cat_{}.bin", feature); }

FeatureSpec with_default_layout(FeatureSpec spec) {
  for (CategoricalFeature& feature : spec.categorical) {
    feature.id_bytes = id_bytes_for(feature.cardinality);
  }
  for (const Split split : kSplits) {
    const std::filesystem::path directory = name_of(split);
    std::vector<Chunk> chunks{{.features = {spec.label}, .file = directory / kLabelFile}};
    if (!spec.numerical.empty()) {
      chunks.push_back({.features = spec.numerical, .file = directory / kNumericalFile});
    }
    for (std::size_t i = 0; i < spec.categorical.size(); ++i) {
      chunks.push_back(
          {.features = {spec.categorical[i].name}, .file = directory / categorical_file(i)});
    }
    spec.sources[static_cast<std::size_t>(split)] = std::move(chunks);
  }
  return spec;
}

FeatureSpec default_spec(const std::vector<std::int64_t>& cardinalities,
                         std::size_t numerical_features) {
  FeatureSpec spec;
  for (std::size_t i = 0; i < cardinalities.size(); ++i) {
    spec.categorical.push_back({.name = categorical_file(i), .cardinality = cardinalities[i]});
  }
  for (std::size_t i = 0; i < numerical_features; ++i) {
    spec.numerical.push_back(fmt::format("num_{}", i));
  }
  return with_default_layout(std::move(spec));
}

}  // namespace roundel::data
