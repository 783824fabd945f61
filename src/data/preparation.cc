#include "data/preparation.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "data/crc32c.h"
#include "data/refuse.h"
#include "data/values.h"
#include "embedding/random.h"
#include "os/file.h"

namespace roundel::data {
namespace {

/// One part of a preparation's meaning. Both the fingerprint and the differences come from these,
/// so they cannot disagree.
struct Fact {
  std::string value;
  /// What to say if another preparation has another value here.
  std::string otherwise;
};

std::vector<Fact> facts_of(const Preparation& preparation) {
  const bool is_table = preparation.input == Preparation::Input::kCsv;
  std::vector<Fact> facts{{.value = std::string(preparation.command()),
                           .otherwise = fmt::format("it was not prepared by `roundel data {}`",
                                                    preparation.command())}};
  for (const ColumnKind kind : {ColumnKind::kCategorical, ColumnKind::kNumerical}) {
    const std::vector<std::size_t> indices = preparation.columns_of(kind);
    facts.push_back({.value = std::to_string(indices.size()),
                     .otherwise = fmt::format("the number of {} columns is not {}", name_of(kind),
                                              indices.size())});
    for (const std::size_t index : indices) {
      const PreparedColumn& column = preparation.columns[index];
      const std::string name = excerpt(column.name);
      facts.push_back({.value = column.name,
                       .otherwise = fmt::format("another column stands in the place of {}", name)});
      const Normalization& scale = column.normalization;
      if (kind == ColumnKind::kCategorical) {
        facts.push_back(
            {.value = fmt::format("{} {}", column.vocabulary.values, column.vocabulary.crc32c),
             .otherwise = fmt::format("the column {} has other ids", name)});
      } else if (is_table) {
        facts.push_back({.value = fmt::format("{} {} {} {}", scale.centre, scale.spread, scale.mean,
                                              scale.deviation),
                         .otherwise = fmt::format("the column {} has other statistics", name)});
      }
    }
  }
  const auto& [negative, positive] = preparation.classes;
  if (is_table) {
    facts.push_back({.value = quote(negative) + quote(positive),
                     .otherwise = fmt::format("the label 1 is not {}, or 0 is not {}",
                                              excerpt(positive), excerpt(negative))});
  } else {
    const CriteoScale scale = preparation.criteo_scale;
    facts.push_back({.value = fmt::format("{} {}", scale.logarithm, scale.missing),
                     .otherwise = "the numbers have another transform"});
  }
  return facts;
}

}  // namespace

double Normalization::compress(double x) const {
  constexpr double kLargest = std::numeric_limits<double>::max();
  return std::asinh(std::clamp((x - centre) / spread, -kLargest, kLargest));
}

float Normalization::operator()(double x) const {
  return static_cast<float>(
      std::clamp<double>((compress(x) - mean) / deviation, -kLargestHalf, kLargestHalf));
}

bool CriteoScale::is_in_range(double x) const {
  return logarithm ? x > -3 : std::abs(x) <= kLargestHalf;
}

float CriteoScale::operator()(double x) const {
  if (logarithm) return is_in_range(x) ? static_cast<float>(std::log(x + 3)) : missing;
  return static_cast<float>(std::clamp<double>(x, -kLargestHalf, kLargestHalf));
}

VocabularyDigest VocabularyDigest::of_file(const std::filesystem::path& path) {
  const InputFile file(path);
  VocabularyDigest digest;
  std::string bytes;
  for (std::uint64_t offset = 0; offset < file.size(); offset += bytes.size()) {
    bytes.resize(std::min<std::uint64_t>(file.size() - offset, 1 << 20));
    file.read_at(offset, std::as_writable_bytes(std::span(bytes)));
    digest.values += std::ranges::count(bytes, '\n');
    digest.crc32c = data::crc32c(bytes, digest.crc32c);
  }
  return digest;
}

std::string_view name_of(ColumnKind kind) {
  constexpr std::array kNames{"label", "numerical", "categorical", "ignored"};
  return kNames[static_cast<std::size_t>(kind)];
}

void PreparedColumn::check_vocabulary(const std::filesystem::path& file) const {
  if (VocabularyDigest::of_file(file) == vocabulary) return;
  refuse("{} is damaged: its checksum is not the one that {} gives for the column {}",
         quote_path(file), kPreparationFile, excerpt(name));
}

std::vector<std::size_t> Preparation::columns_of(ColumnKind kind) const {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    if (columns[i].kind == kind) indices.push_back(i);
  }
  return indices;
}

std::string_view Preparation::command() const { return input == Input::kCsv ? "csv" : "criteo"; }

std::vector<std::filesystem::path> Preparation::files() const {
  std::vector<std::filesystem::path> paths{kPreparationFile};
  const std::size_t vocabularies = columns_of(ColumnKind::kCategorical).size();
  for (std::size_t i = 0; i < vocabularies; ++i) paths.emplace_back(vocabulary_file(i));
  return paths;
}

void Preparation::verify() const {
  std::size_t feature = 0;
  for (const std::size_t index : columns_of(ColumnKind::kCategorical)) {
    columns[index].check_vocabulary(directory / vocabulary_file(feature++));
  }
}

std::string Preparation::fingerprint() const {
  std::uint64_t hash = 0;
  for (const Fact& fact : facts_of(*this)) {
    hash = embedding::random_bits(hash, fact.value.size());
    for (const char letter : fact.value) {
      hash = embedding::random_bits(hash, static_cast<unsigned char>(letter));
    }
  }
  return fmt::format("{:016x}", hash);
}

std::optional<std::string> Preparation::difference(const Preparation& other) const {
  const std::vector<Fact> ours = facts_of(*this);
  const auto found =
      std::ranges::mismatch(ours, facts_of(other), {}, &Fact::value, &Fact::value).in1;
  if (found == ours.end()) return std::nullopt;
  return found->otherwise;
}

std::string vocabulary_file(std::size_t feature) {
  return fmt::format("vocabularies/cat_{}.txt", feature);
}

std::string positional_name(std::size_t column) { return fmt::format("column_{}", column); }

std::vector<PreparedColumn> criteo_columns() {
  std::vector<PreparedColumn> columns{{.name = "label", .kind = ColumnKind::kLabel}};
  for (std::size_t i = 1; i <= kCriteoNumerical; ++i) {
    columns.push_back({.name = fmt::format("I{}", i), .kind = ColumnKind::kNumerical});
  }
  for (std::size_t i = 1; i <= kCriteoCategorical; ++i) {
    columns.push_back({.name = fmt::format("C{}", i), .kind = ColumnKind::kCategorical});
  }
  return columns;
}

}  // namespace roundel::data
