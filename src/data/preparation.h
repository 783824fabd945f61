#pragma once

// What a model's inputs mean: how `roundel data` turned the columns of a table or of Criteo's logs
// into numbers and ids. It is stored as preparation.yaml and vocabularies/, in a data set and in
// each checkpoint that was trained on it. docs/data.md has the format.

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/yaml.h"

namespace roundel::data {

inline constexpr std::string_view kPreparationFile = "preparation.yaml";
/// Of preparation.yaml, the vocabularies, and the work that an interrupted run leaves. Earlier ones
/// are read too.
inline constexpr int kPreparationVersion = 2;

/// (asinh((x - centre) / spread) - mean) / deviation, within the range of half precision.
struct Normalization {
  [[nodiscard]] double compress(double x) const;
  [[nodiscard]] float operator()(double x) const;
  bool operator==(const Normalization&) const = default;

  double centre = 0;
  double spread = 1;
  double mean = 0;
  double deviation = 1;
};

struct CriteoScale {
  /// Whether `x` is neither clamped nor taken for missing.
  [[nodiscard]] bool is_in_range(double x) const;
  [[nodiscard]] float operator()(double x) const;
  bool operator==(const CriteoScale&) const = default;

  /// ln(x + 3), for which x <= -3 counts as missing. Otherwise x is clamped to half precision.
  bool logarithm = true;
  /// What a missing value becomes.
  float missing = 0;
};

/// What identifies the contents of a vocabulary's file.
struct VocabularyDigest {
  static VocabularyDigest of_file(const std::filesystem::path& path);
  bool operator==(const VocabularyDigest&) const = default;

  /// The cardinality is one more.
  std::int64_t values = 0;
  std::uint32_t crc32c = 0;
};

enum class ColumnKind : std::uint8_t { kLabel, kNumerical, kCategorical, kIgnored };
std::string_view name_of(ColumnKind kind);

struct PreparedColumn {
  /// Distinct from every other.
  std::string name{};
  ColumnKind kind = ColumnKind::kIgnored;
  /// As the header spelled it, if `name` is a shortened form of that.
  std::string full_name{};
  /// Of a table's numerical column. The mark is known if the training file showed it.
  Normalization normalization{};
  std::optional<char> decimal{};
  /// Of a categorical column.
  VocabularyDigest vocabulary{};

  /// Refuses, as damaged, a file of this column's vocabulary that has another digest.
  void check_vocabulary(const std::filesystem::path& file) const;
};

struct Preparation {
  enum class Input : std::uint8_t { kCsv, kCriteo };

  /// The columns of one kind, as indices into `columns`. The n-th is the model's n-th feature.
  [[nodiscard]] std::vector<std::size_t> columns_of(ColumnKind kind) const;
  [[nodiscard]] std::size_t label_column() const { return columns_of(ColumnKind::kLabel).front(); }
  /// The subcommand of `roundel data` that takes such input: "csv" or "criteo".
  [[nodiscard]] std::string_view command() const;

  /// All that a copy needs, relative to `directory`.
  [[nodiscard]] std::vector<std::filesystem::path> files() const;
  /// Reads the vocabularies through, and refuses one that is missing or damaged, by name.
  void verify() const;

  /// Sixteen hexadecimal digits that depend on the features' names, order, statistics and ids and
  /// on the label's classes, and on nothing else.
  [[nodiscard]] std::string fingerprint() const;
  /// Nothing if the two mean the same. Otherwise the first difference, as in "the column 'shop' has
  /// other ids", with `other` as its subject.
  [[nodiscard]] std::optional<std::string> difference(const Preparation& other) const;

  /// As top-level entries of preparation.yaml.
  [[nodiscard]] std::string to_yaml() const;

  /// Where it was read from.
  std::filesystem::path directory{};
  Input input = Input::kCsv;
  /// In the order of the training file. Criteo's are named label, I1 to I13 and C1 to C26.
  std::vector<PreparedColumn> columns{};
  /// Whether the names came from a header.
  bool has_header = false;
  /// Of the training file, if known.
  std::optional<char> separator{};
  /// The marks that the user added to the usual ones for a missing value.
  std::vector<std::string> missing{};
  /// The negative and the positive label, as first spelled.
  std::array<std::string, 2> classes{"0", "1"};
  CriteoScale criteo_scale{};
  /// Whether the user asked that the training rows be taken in the order of the file.
  bool keeps_order = false;
};

/// The preparation in a data set or a checkpoint's folder. Nothing if there is none, as for
/// synthetic or transcoded data, or that of other programs. Throws UsageError for damage.
std::optional<Preparation> find_preparation(const std::filesystem::path& directory);

/// The same, but refuses a directory that has none.
Preparation load_preparation(const std::filesystem::path& directory);

/// The preparation.yaml of a directory. Refuses a version that this program does not know.
YamlDocument read_preparation_file(const std::filesystem::path& directory);

/// Where a categorical feature's vocabulary lies, relative to the preparation.
std::string vocabulary_file(std::size_t feature);

/// What a column without a name is called.
std::string positional_name(std::size_t column);

/// For Criteo's logs, without the vocabularies' digests.
std::vector<PreparedColumn> criteo_columns();

inline constexpr std::size_t kCriteoNumerical = 13;
inline constexpr std::size_t kCriteoCategorical = 26;
inline constexpr std::size_t kCriteoFields = 1 + kCriteoNumerical + kCriteoCategorical;

}  // namespace roundel::data
