#include "data/prepare/csv.h"

#include <algorithm>
#include <set>
#include <utility>

#include "data/prepare/csv_columns.h"
#include "data/prepare/csv_schema.h"
#include "data/prepare/vocabulary.h"
#include "data/refuse.h"
#include "data/split_binary.h"
#include "data/table/cells.h"
#include "data/values.h"
#include "data/yaml.h"

namespace roundel::data {
namespace {

using Role = SchemaColumn::Role;

// Files are numbered like the splits.
constexpr std::size_t kTrain = 0;
constexpr std::size_t kTest = 1;

/// What a column's step leaves: a remark for the user, an entry of preparation.yaml, and for a
/// categorical one its cardinality.
enum Note : std::uint8_t { kRemark, kEntry, kCardinality };

struct Column : SchemaColumn {
  /// Among the features of its kind.
  std::size_t feature = 0;
  std::array<Survey, 2> surveys{};
  std::array<char, 2> decimals{'.', '.'};
  Workspace::Notes notes{};
};

class CsvRun {
 public:
  CsvRun(const Workspace& workspace, const CsvOptions& options, const CsvSchema& schema)
      : workspace_(workspace),
        options_(options),
        missing_{.extra = options.missing},
        tables_(workspace, schema.layouts) {
    for (const SchemaColumn& column : schema.columns) columns_.push_back({column});
    if (options.shuffle_seed) shuffle_.emplace(tables_.rows(kTrain), *options.shuffle_seed);
  }

  Prepared run() {
    const Job& job = workspace_.job();
    for (const std::size_t file : {kTrain, kTest}) {
      job.report(fmt::format("{}: {} rows, {}.", quote_path(tables_.layout(file).path),
                             tables_.rows(file), tables_.layout(file).describe()));
    }
    parallel_for(job.threads, columns_.size(),
                 [&](std::size_t i, std::size_t) { survey(columns_[i]); });
    decide_roles();
    for (const std::size_t file : {kTrain, kTest}) decide_decimals(file);
    parallel_for(job.threads, columns_.size(), [&](std::size_t i, std::size_t) {
      Column& column = columns_[i];
      if (column.role == Role::kIgnored) return;
      column.notes = workspace_.once(fmt::format("column-{}", i), [&] { return write(column); });
    });
    if (numerical_ > 0) {
      parallel_for(job.threads, 2, [&](std::size_t file, std::size_t) { join_numerical(file); });
    }
    report_columns();
    return summarize();
  }

 private:
  [[nodiscard]] CsvColumn in_file(std::size_t file, const Column& column) const {
    if (file == kTrain) return {.file = file, .index = column.index};
    if (!column.test_index) {
      refuse("{} lacks column {}", quote_path(tables_.layout(file).path), column.index);
    }
    return {.file = file, .index = *column.test_index};
  }

  void survey(Column& column) const {
    if (column.role != Role::kUndecided) return;
    column.surveys[kTrain] = Survey::of(tables_, in_file(kTrain, column), missing_);
    if (!column.surveys[kTrain].is_mostly_numbers()) return;
    column.surveys[kTest] = Survey::of(tables_, in_file(kTest, column), missing_);
  }

  void decide_roles() {
    std::size_t categorical = 0;
    for (Column& column : columns_) {
      const Survey& train = column.surveys[kTrain];
      if (column.role == Role::kUndecided && train.categories == 0) {
        column.role = Role::kIgnored;
        column.remark = "it has no values";
      } else if (column.role == Role::kUndecided) {
        column.role = train.is_mostly_numbers() ? Role::kNumerical : Role::kCategorical;
      }
      if (column.role == Role::kNumerical) column.feature = numerical_++;
      if (column.role == Role::kCategorical) column.feature = categorical++;
    }
    if (numerical_ + categorical == 0) {
      refuse("{} has no column to learn from besides the label", quote_path(options_.train));
    }
  }

  /// A column that can be read both ways follows the others of its file, then the training file,
  /// or else the separator.
  void decide_decimals(std::size_t file) {
    std::set<char> evident;
    for (const Column& column : columns_) {
      const std::optional<char> mark = column.surveys[file].evident_decimal();
      if (column.role == Role::kNumerical && mark) evident.insert(*mark);
    }
    const char separator = tables_.layout(file).separator;
    for (Column& column : columns_) {
      if (column.role != Role::kNumerical) continue;
      const Survey& own = column.surveys[file];
      std::optional<char> mark = options_.decimal ? options_.decimal : own.evident_decimal();
      if (!mark && evident.size() == 1) mark = *evident.begin();
      const bool like_train = file != kTrain && separator == tables_.layout(kTrain).separator;
      if (!mark && like_train && column.decimals[kTrain] == ',') mark = ',';
      const bool is_usual = separator == ',' ||
                            (separator != ';' && own.ambiguous_cell.find(',') == std::string::npos);
      if (!mark && !own.ambiguous_cell.empty() && !is_usual) {
        refuse(
            "{}: {} in the column {} may have a decimal mark or grouped thousands; give "
            "--decimal point or --decimal comma",
            tables_.locate(file, own.ambiguous_row), excerpt(own.ambiguous_cell),
            excerpt(column.name));
      }
      column.decimals[file] = mark.value_or('.');
    }
  }

  [[nodiscard]] ColumnWriter writer(std::size_t file, std::string_view name,
                                    std::size_t row_bytes) const {
    return {workspace_.staged(std::filesystem::path(name_of(kSplits[file])) / name), row_bytes,
            file == kTrain && shuffle_ ? &*shuffle_ : nullptr};
  }

  [[nodiscard]] std::filesystem::path halves(std::size_t file, std::size_t feature) const {
    return workspace_.scratch(fmt::format("numerical-{}-{}", file, feature));
  }

  [[nodiscard]] Workspace::Notes write(const Column& column) const {
    if (column.role == Role::kLabel) return write_label(column);
    return column.role == Role::kNumerical ? write_numerical(column) : write_categorical(column);
  }

  [[nodiscard]] Workspace::Notes write_label(const Column& column) const {
    LabelClasses classes(tables_, in_file(kTrain, column), options_.positive);
    for (const std::size_t file : {kTrain, kTest}) {
      tables_.write(in_file(file, column), writer(file, kLabelFile, 1),
                    [&](std::size_t row, std::string_view cell) {
                      return classes.classify(file, row, cell);
                    });
    }
    const double share =
        static_cast<double>(classes.count(1)) / static_cast<double>(tables_.rows(kTrain));
    return {fmt::format("1 is {} ({:.1f}%), 0 is {}{}", excerpt(classes.name(1)), 100 * share,
                        excerpt(classes.name(0)),
                        classes.is_sorted() && !shuffle_
                            ? "; the rows are sorted by it, so give --shuffle before training"
                            : ""),
            fmt::format("positive: {}, negative: {}", yaml_string(classes.name(1)),
                        yaml_string(classes.name(0)))};
  }

  [[nodiscard]] std::optional<double> number(const Column& column, std::size_t file,
                                             std::size_t row, std::string_view cell) const {
    if (missing_.number(cell)) return std::nullopt;
    const std::optional<double> value = parse_number(cell, column.decimals[file]);
    if (value) return value;
    refuse(
        "{}: {} is not a number{}, but the column {} is numerical; correct it, name it in "
        "--missing, or name the column in --categorical",
        tables_.locate(file, row), excerpt(cell),
        column.decimals[file] == ',' ? " with a decimal comma" : "", excerpt(column.name));
  }

  [[nodiscard]] Workspace::Notes write_numerical(const Column& column) const {
    const std::size_t present = column.surveys[kTrain].values;
    const Normalization normalize = Normalization::fit(
        [&](const std::function<void(double)>& take) {
          tables_.for_each(in_file(kTrain, column), [&](std::size_t row, std::string_view cell) {
            if (const std::optional<double> x = number(column, kTrain, row, cell)) take(*x);
          });
        },
        present);
    for (const std::size_t file : {kTrain, kTest}) {
      tables_.write(in_file(file, column), {halves(file, column.feature), kHalfBytes},
                    [&](std::size_t row, std::string_view cell) {
                      const std::optional<double> x = number(column, file, row, cell);
                      return x ? normalize(*x) : 0.0F;
                    });
    }
    return {fmt::format("median {:.6g}, spread {:.6g}{}{}", normalize.centre, normalize.spread,
                        column.decimals[kTrain] == ',' ? ", decimal comma" : "",
                        remark_on(tables_.rows(kTrain) - present, "missing")),
            fmt::format("centre: {}, spread: {}, mean: {}, deviation: {}",
                        yaml_real(normalize.centre), yaml_real(normalize.spread),
                        yaml_real(normalize.mean), yaml_real(normalize.deviation))};
  }

  [[nodiscard]] Workspace::Notes write_categorical(const Column& column) const {
    Vocabulary vocabulary;
    std::size_t absent = 0;
    tables_.for_each(in_file(kTrain, column), [&](std::size_t, std::string_view cell) {
      if (missing_.category(cell)) {
        ++absent;
      } else {
        vocabulary.count(cell);
      }
    });
    const std::int64_t cardinality = vocabulary.freeze(
        options_.frequency_threshold, workspace_.staged(vocabulary_file(column.feature)));
    std::array<std::size_t, 2> unknown{};
    for (const std::size_t file : {kTrain, kTest}) {
      tables_.write(in_file(file, column),
                    writer(file, categorical_file(column.feature), id_bytes_for(cardinality)),
                    [&](std::size_t, std::string_view cell) {
                      const std::int32_t id = vocabulary.look_up(cell);
                      unknown[file] += id == 0 && !missing_.category(cell) ? 1 : 0;
                      return id;
                    });
    }
    return {fmt::format("{} values{}{}{}", cardinality - 1, remark_on(absent, "missing"),
                        remark_on(unknown[kTrain], "too rare"),
                        remark_on(unknown[kTest], "unknown in the test file")),
            "vocabulary: " + vocabulary_file(column.feature), std::to_string(cardinality)};
  }

  static std::string remark_on(std::size_t rows, std::string_view what) {
    return rows == 0 ? "" : fmt::format(", {} {}", rows, what);
  }

  void join_numerical(std::size_t file) const {
    workspace_.once(fmt::format("numerical-{}", file), [&] {
      std::vector<std::filesystem::path> paths;
      paths.reserve(numerical_);
      for (std::size_t i = 0; i < numerical_; ++i) paths.push_back(halves(file, i));
      interleave(paths, tables_.rows(file), writer(file, kNumericalFile, numerical_ * kHalfBytes));
      return Workspace::Notes();
    });
  }

  static std::string_view kind_of(const Column& column) {
    constexpr std::array kKinds{"", "label", "numerical", "categorical", "ignored"};
    return kKinds[static_cast<std::size_t>(column.role)];
  }

  void report_columns() const {
    std::size_t name_width = 0;
    for (const Column& column : columns_) {
      name_width = std::max(name_width, excerpt(column.name).size());
    }
    std::set<std::size_t> matched;
    for (const Column& column : columns_) {
      if (column.test_index) matched.insert(*column.test_index);
      workspace_.job().report(fmt::format(
          "{:>4}  {:<{}}  {:<11}  {}", column.index, excerpt(column.name), name_width,
          kind_of(column), column.notes.empty() ? column.remark : column.notes[kRemark]));
    }
    const std::vector<std::string>& header = tables_.layout(kTest).header;
    for (std::size_t i = 0; i < header.size(); ++i) {
      if (matched.contains(i) || tables_.layout(kTrain).find(header[i])) continue;
      workspace_.job().report(fmt::format("The column {} is only in the test file, and is ignored.",
                                          excerpt(header[i])));
    }
  }

  [[nodiscard]] Prepared summarize() const {
    Prepared prepared;
    prepared.details = fmt::format("rows: {{train: {}, test: {}}}\ncolumns:\n",
                                   tables_.rows(kTrain), tables_.rows(kTest));
    for (const Column& column : columns_) {
      prepared.details +=
          fmt::format("- {{name: {}, kind: {}{}}}\n", yaml_string(column.name), kind_of(column),
                      column.notes.empty() ? "" : ", " + column.notes[kEntry]);
      if (column.role == Role::kLabel) prepared.spec.label = column.name;
      if (column.role == Role::kNumerical) prepared.spec.numerical.push_back(column.name);
      if (column.role == Role::kCategorical) {
        prepared.spec.categorical.push_back(
            {.name = column.name, .cardinality = std::stoll(column.notes[kCardinality])});
      }
    }
    prepared.spec = with_default_layout(std::move(prepared.spec));
    return prepared;
  }

  const Workspace& workspace_;
  const CsvOptions& options_;
  MissingMarks missing_;
  CsvTables tables_;
  std::optional<Shuffle> shuffle_;
  std::vector<Column> columns_;
  std::size_t numerical_ = 0;
};

std::string describe(const CsvOptions& options) {
  std::string text = fmt::format(
      "{} {} {} {} {} {} {}", quote(options.label), quote(options.positive.value_or("")),
      options.format.identity(), options.decimal.value_or('?'), options.frequency_threshold,
      options.shuffle_seed.has_value(), options.shuffle_seed.value_or(0));
  for (const auto* list : {&options.categorical, &options.ignore, &options.missing}) {
    text += '\n';
    for (const std::string& item : *list) text += quote(item);
  }
  return text;
}

}  // namespace

void prepare_csv(const Job& job, const CsvOptions& options) {
  const CsvSchema schema(options);
  prepare(job,
          {.command = "csv", .options = describe(options), .inputs = {options.train, options.test}},
          [&](const Workspace& workspace) { return CsvRun(workspace, options, schema).run(); });
}

}  // namespace roundel::data
