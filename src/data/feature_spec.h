#pragma once

// feature_spec.yaml: which features a data set has, and in which files they lie.

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::data {

enum class Split : std::uint8_t { kTrain, kTest };
inline constexpr std::array kSplits{Split::kTrain, Split::kTest};

constexpr std::string_view name_of(Split split) {
  return split == Split::kTrain ? "train" : "test";
}

/// Ids are 32-bit, and the split binary format reserves the largest value.
inline constexpr std::int64_t kMaxCardinality = 2147483646;
inline constexpr std::int64_t kMaxHotness = 65536;
inline constexpr double kMaxAlpha = 100;
inline constexpr std::size_t kMaxFeatures = 10000;
/// Room for that many features with names of 200 bytes, each of which a spec has four times.
inline constexpr std::size_t kMaxSpecBytes = std::size_t{16} << 20;

struct CategoricalFeature {
  std::string name{};
  /// Ids lie in [0, cardinality). 0 stands for `auto`, which only transcoding accepts.
  std::int64_t cardinality = 0;
  /// Ids per sample. In TFRecords any value above 1 only says that the number varies.
  std::int64_t hotness = 1;
  /// The exponent of the power law that synthetic ids follow.
  std::optional<double> alpha{};
  /// The width of an id in a split binary file: 1, 2 or 4.
  std::size_t id_bytes = 4;
};

/// Features that are stored together.
struct Chunk {
  std::vector<std::string> features{};
  /// Relative to the spec's directory, unless absolute.
  std::filesystem::path file{};
};

/// Features are listed in the model's order.
struct FeatureSpec {
  std::vector<CategoricalFeature> categorical{};
  /// May be empty.
  std::vector<std::string> numerical{};
  std::string label = "label";
  /// By split. Empty for TFRecords and synthetic data, whose spec names no files.
  std::array<std::vector<Chunk>, 2> sources{};

  [[nodiscard]] const std::vector<Chunk>& chunks(Split split) const {
    return sources[static_cast<std::size_t>(split)];
  }
};

/// What a spec is read for, which decides what it must contain.
enum class SpecUse : std::uint8_t { kSplitBinary, kTfRecords, kSynthetic, kCsv };

/// Throws UsageError with the file, line and cause.
FeatureSpec load_feature_spec(const std::filesystem::path& file, SpecUse use);
/// The same from text; `file` only names it in errors.
FeatureSpec parse_feature_spec(const std::string& text, const std::filesystem::path& file,
                               SpecUse use);

/// As YAML. Chunks are written as split binary ones.
std::string format_feature_spec(const FeatureSpec& spec);

/// The width that writers give the ids of a table.
constexpr std::size_t id_bytes_for(std::int64_t cardinality) {
  if (cardinality < 127) return 1;
  return cardinality < 32767 ? 2 : 4;
}

}  // namespace roundel::data
