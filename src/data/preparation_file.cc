// preparation.yaml, read and written.

#include <algorithm>

#include "core/text.h"
#include "data/feature_spec.h"
#include "data/preparation.h"
#include "data/real.h"
#include "data/refuse.h"
#include "os/file.h"
#include "os/text_input.h"

namespace roundel::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLogarithm = "ln(x + 3)";

class PreparationParser {
 public:
  explicit PreparationParser(const fs::path& directory)
      : yaml_(read_preparation_file(directory)),
        root_(yaml_.root()),
        is_version_1_(text(root_, "format_version") == "1"),
        result_{.directory = directory} {}

  std::optional<Preparation> parse() {
    const YamlNode* input = root_.find(is_version_1_ ? "command" : "input");
    const std::string_view kind = input == nullptr ? "" : std::string_view(input->text);
    if (kind == "csv") {
      parse_table();
    } else if (kind == "criteo") {
      parse_criteo();
    } else if (input == nullptr || is_version_1_) {
      return std::nullopt;
    } else {
      yaml_.refuse_at(*input, "'input' must be csv or criteo, but is " + excerpt(kind));
    }
    if (is_version_1_) return with_digests();
    result_.keeps_order = flag(root_, "keeps_order");
    if (text(root_, "fingerprint") != result_.fingerprint()) {
      refuse("{} is damaged, or was edited: its columns do not have the fingerprint that it gives",
             quote_path(result_.directory / kPreparationFile));
    }
    return result_;
  }

 private:
  [[nodiscard]] const YamlNode& member(const YamlNode& map, std::string_view key) const {
    return yaml_.member(map, key, &map == &root_ ? "the file" : "the entry");
  }

  [[nodiscard]] const std::string& text(const YamlNode& map, std::string_view key) const {
    return yaml_.text(member(map, key), quote(key));
  }

  [[nodiscard]] double real(const YamlNode& map, std::string_view key,
                            bool is_divisor = false) const {
    const std::optional<double> value = parse_real(text(map, key));
    if (value && (!is_divisor || *value > 0)) return *value;
    yaml_.refuse_at(member(map, key),
                    fmt::format("{} must be a number{}, but is {}", quote(key),
                                is_divisor ? " above 0" : "", excerpt(text(map, key))));
  }

  [[nodiscard]] std::size_t choice(const YamlNode& map, std::string_view key,
                                   const std::vector<std::string_view>& choices) const {
    const auto found = std::ranges::find(choices, text(map, key));
    if (found != choices.end()) return static_cast<std::size_t>(found - choices.begin());
    yaml_.refuse_at(member(map, key),
                    fmt::format("{} cannot be {}", quote(key), excerpt(text(map, key))));
  }

  [[nodiscard]] bool flag(const YamlNode& map, std::string_view key) const {
    return choice(map, key, {"false", "true"}) == 1;
  }

  [[nodiscard]] const YamlNode& list(std::string_view key) const {
    yaml_.expect(member(root_, key), YamlNode::Kind::kList, quote(key));
    return member(root_, key);
  }

  [[nodiscard]] VocabularyDigest digest(const YamlNode& entry) const {
    if (is_version_1_) return {};
    return {.values = yaml_.integer(member(entry, "values"), "'values'", 0, kMaxCardinality - 1),
            .crc32c = static_cast<std::uint32_t>(
                yaml_.integer(member(entry, "crc32c"), "'crc32c'", 0, UINT32_MAX))};
  }

  PreparedColumn parse_column(const YamlNode& entry) {
    PreparedColumn column{.name = text(entry, "name"),
                          .kind = static_cast<ColumnKind>(choice(
                              entry, "kind", {"label", "numerical", "categorical", "ignored"}))};
    if (entry.find("full_name") != nullptr) column.full_name = text(entry, "full_name");
    if (column.kind == ColumnKind::kLabel) {
      result_.classes = {text(entry, "negative"), text(entry, "positive")};
    } else if (column.kind == ColumnKind::kCategorical) {
      column.vocabulary = digest(entry);
    } else if (column.kind == ColumnKind::kNumerical) {
      column.normalization = {.centre = real(entry, "centre"),
                              .spread = real(entry, "spread", true),
                              .mean = real(entry, "mean"),
                              .deviation = real(entry, "deviation", true)};
      if (entry.find("decimal") != nullptr) {
        column.decimal = choice(entry, "decimal", {"point", "comma"}) == 0 ? '.' : ',';
      }
    }
    return column;
  }

  void parse_table() {
    const YamlNode& columns = list("columns");
    for (const YamlNode::Pointer& entry : columns.items) {
      const std::string nameless = positional_name(result_.columns.size());
      result_.has_header |= result_.columns.emplace_back(parse_column(*entry)).name != nameless;
    }
    if (result_.columns_of(ColumnKind::kLabel).size() != 1) {
      yaml_.refuse_at(columns, "exactly one column must be the label");
    }
    if (is_version_1_) return;
    result_.has_header = flag(root_, "header");
    result_.missing = yaml_.texts(list("missing"), "'missing'");
    if (root_.find("separator") != nullptr) result_.separator = text(root_, "separator")[0];
  }

  void parse_criteo() {
    result_.input = Preparation::Input::kCriteo;
    result_.separator = '\t';
    result_.columns = criteo_columns();
    const YamlNode& numerical = member(root_, "numerical");
    result_.criteo_scale = {.logarithm = choice(numerical, "transform", {"none", kLogarithm}) == 1,
                            .missing = static_cast<float>(real(numerical, "missing"))};
    const YamlNode& categorical = list("categorical");
    if (categorical.items.size() != kCriteoCategorical) {
      yaml_.refuse_at(categorical, "'categorical' must have 26 entries");
    }
    for (std::size_t i = 0; i < kCriteoCategorical; ++i) {
      result_.columns[1 + kCriteoNumerical + i].vocabulary = digest(*categorical.items[i]);
    }
  }

  /// Version 1 has no digests. Its trainer read no vocabularies, so a data set may lack them all.
  std::optional<Preparation> with_digests() {
    std::size_t feature = 0;
    for (const std::size_t index : result_.columns_of(ColumnKind::kCategorical)) {
      const fs::path path = result_.directory / vocabulary_file(feature++);
      if (!is_present(path.parent_path())) return std::nullopt;
      result_.columns[index].vocabulary = VocabularyDigest::of_file(path);
    }
    return result_;
  }

  YamlDocument yaml_;
  const YamlNode& root_;
  bool is_version_1_;
  Preparation result_;
};

std::string format_vocabulary(std::size_t feature, VocabularyDigest digest) {
  return fmt::format("vocabulary: {}, values: {}, crc32c: {}", vocabulary_file(feature),
                     digest.values, digest.crc32c);
}

std::string format_table(const Preparation& table) {
  std::string text = fmt::format("header: {}\n", table.has_header);
  if (table.separator) text += fmt::format("separator: {}\n", yaml_string({&*table.separator, 1}));
  std::string marks;
  for (const std::string& mark : table.missing) {
    marks += (marks.empty() ? "" : ", ") + yaml_string(mark);
  }
  text += fmt::format("missing: [{}]\ncolumns:\n", marks);
  std::size_t feature = 0;
  for (const PreparedColumn& column : table.columns) {
    text += fmt::format("- {{name: {}, kind: {}", yaml_string(column.name), name_of(column.kind));
    if (!column.full_name.empty()) text += ", full_name: " + yaml_string(column.full_name);
    if (column.kind == ColumnKind::kLabel) {
      text += fmt::format(", positive: {}, negative: {}", yaml_string(table.classes[1]),
                          yaml_string(table.classes[0]));
    } else if (column.kind == ColumnKind::kCategorical) {
      text += ", " + format_vocabulary(feature++, column.vocabulary);
    } else if (column.kind == ColumnKind::kNumerical) {
      const Normalization& scale = column.normalization;
      text +=
          fmt::format(", centre: {}, spread: {}, mean: {}, deviation: {}", yaml_real(scale.centre),
                      yaml_real(scale.spread), yaml_real(scale.mean), yaml_real(scale.deviation));
      if (column.decimal) text += column.decimal == '.' ? ", decimal: point" : ", decimal: comma";
    }
    text += "}\n";
  }
  return text;
}

std::string format_criteo(const Preparation& logs) {
  std::string text = fmt::format("numerical: {{transform: {}, missing: {}}}\ncategorical:\n",
                                 logs.criteo_scale.logarithm ? kLogarithm : "none",
                                 yaml_real(logs.criteo_scale.missing));
  std::size_t feature = 0;
  for (const std::size_t index : logs.columns_of(ColumnKind::kCategorical)) {
    text += fmt::format("- {{column: {}, {}}}\n", index,
                        format_vocabulary(feature++, logs.columns[index].vocabulary));
  }
  return text;
}

}  // namespace

std::string Preparation::to_yaml() const {
  return fmt::format("input: {}\nfingerprint: \"{}\"\nkeeps_order: {}\n{}", command(),
                     fingerprint(), keeps_order,
                     input == Input::kCsv ? format_table(*this) : format_criteo(*this));
}

YamlDocument read_preparation_file(const fs::path& directory) {
  const fs::path path = directory / kPreparationFile;
  YamlDocument yaml(read_text_file(path, kMaxSpecBytes), path);
  const YamlNode& version = yaml.member(yaml.root(), "format_version", "the file");
  const std::int64_t number = parse_integer(version.text).value_or(0);
  if (number < 1 || number > kPreparationVersion) {
    yaml.refuse_at(
        version, fmt::format("the data has format version {}, but this program knows only 1 to {}",
                             excerpt(version.text), kPreparationVersion));
  }
  return yaml;
}

std::optional<Preparation> find_preparation(const fs::path& directory) {
  if (!is_present(directory / kPreparationFile)) return std::nullopt;
  return PreparationParser(directory).parse();
}

Preparation load_preparation(const fs::path& directory) {
  if (std::optional<Preparation> found = find_preparation(directory)) return *std::move(found);
  refuse(
      "{} holds no data that `roundel data csv` or `criteo` prepared: it has no {} with columns "
      "and vocabularies",
      quote_path(directory), kPreparationFile);
}

}  // namespace roundel::data
