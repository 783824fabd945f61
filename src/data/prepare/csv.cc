#include "data/prepare/csv.h"

#include <algorithm>
#include <utility>

#include "data/prepare/csv_report.h"
#include "data/prepare/csv_schema.h"
#include "data/prepare/csv_writer.h"
#include "data/prepare/label_classes.h"
#include "data/refuse.h"
#include "data/split_binary.h"

namespace roundel::data {
namespace {

/// The steps from parsed files to a data set: the label's classes, the splits, each column's kind,
/// the decimal marks, and then the files. Under --like, a model has settled the first and the
/// third.
class CsvRun {
 public:
  CsvRun(const Workspace& workspace, const CsvOptions& options, CsvSchema schema)
      : workspace_(workspace),
        job_(workspace.job()),
        options_(options),
        schema_(std::move(schema)),
        preparation_(schema_.preparation),
        label_(preparation_.label_column()),
        missing_{.extra = preparation_.missing},
        tables_(workspace, schema_.layouts),
        surveys_(preparation_.columns.size()) {}

  Prepared run() {
    for (std::size_t file = 0; file < schema_.layouts.size(); ++file) {
      job_.report(fmt::format("{}: {} rows, {}.", quote_path(tables_.layout(file).path),
                              tables_.rows(file), tables_.layout(file).describe()));
    }
    if (!options_.like) find_classes();
    const LabelEncoder labels(preparation_.classes, missing_);
    split_rows(labels);
    parallel_for(job_.threads, surveys_.size(), [&](std::size_t i, std::size_t) { survey(i); });
    if (preparation_.columns_of(ColumnKind::kIgnored).size() + 1 == surveys_.size()) {
      refuse("{} has no column to learn from besides the label", quote_path(options_.train));
    }
    decide_decimal_marks();
    report_columns(job_, schema_, write(labels));
    return {.spec = spec(),
            .details = fmt::format("rows: {{train: {}, test: {}}}\n{}", splits_[kTrain].count(),
                                   splits_[kTest].count(), preparation_.to_yaml())};
  }

 private:
  [[nodiscard]] CsvColumn in_file(std::size_t file, std::size_t column) const {
    const std::optional<std::size_t> position = schema_.positions[file][column];
    if (position) return {.file = file, .index = *position};
    refuse("{} lacks column {}", quote_path(tables_.layout(file).path), column);
  }

  [[nodiscard]] CsvColumn in_split(std::size_t split, std::size_t column) const {
    return splits_[split].column(in_file(splits_[split].file, column).index);
  }

  [[nodiscard]] CsvWriter::Parts parts(std::size_t column) const {
    return {in_split(kTrain, column), in_split(kTest, column)};
  }

  void find_classes() {
    LabelClasses classes;
    tables_.for_each(in_file(0, label_), [&](std::size_t, std::string_view cell) {
      if (missing_.is_extra(cell) || classes.add(cell)) return;
      refuse_third_class(cell, {classes.name(0), classes.name(1)});
    });
    classes.settle();
    if (classes.size() == 0) refuse("{}: every label is missing", quote_path(options_.train));
    if (classes.size() == 1) {
      // Where one class was left blank, the first blank is the better thing to point at.
      const LabelEncoder lone({classes.name(0), classes.name(0)}, missing_);
      labelled_rows(tables_, in_file(0, label_), lone, options_.skip_unlabelled);
      refuse("{}: every label is {}, but training needs two classes", quote_path(options_.train),
             excerpt(classes.name(0)));
    }
    preparation_.classes = classes.ordered(options_.positive);
  }

  [[nodiscard]] SplitRows rows_of(std::size_t file, const LabelEncoder& labels) const {
    SplitRows rows =
        labelled_rows(tables_, in_file(file, label_), labels, options_.skip_unlabelled);
    const std::string path = quote_path(tables_.layout(file).path);
    if (rows.count() == 0) refuse("{}: every label is missing", path);
    if (const std::size_t skipped = tables_.rows(file) - rows.count(); skipped > 0) {
      job_.report(fmt::format("{}: {} rows have no label, and are left out.", path, skipped));
    }
    return rows;
  }

  void split_rows(const LabelEncoder& labels) {
    auto& [train, test] = splits_;
    if (!options_.train.empty()) train = rows_of(0, labels);
    if (!options_.test.empty()) {
      test = rows_of(schema_.layouts.size() - 1, labels);
      if (options_.train.empty()) train.chosen.resize(tables_.rows(0));
      return;
    }
    test = hold_out(train, tables_, in_file(0, label_).index, labels, options_.test_share,
                    options_.seed);
    if (options_.test_share == 0) return;
    if (test.count() == 0) {
      refuse("{} has too few rows to hold some out; give --test", quote_path(options_.train));
    }
    // A draw takes from each class, so only the last rows can leave a side with one.
    const auto lacks_a_class = [](const SplitRows& rows) {
      return std::ranges::min(rows.labels) == 0;
    };
    if (!options_.seed && !options_.like && (lacks_a_class(train) || lacks_a_class(test))) {
      refuse(
          "{}: the {} rows all have the same label, so the last ones cannot be the test split; "
          "leave out --noshuffle, or give --test or another --test_share",
          quote_path(options_.train),
          lacks_a_class(train) ? fmt::format("first {}", train.count())
                               : fmt::format("last {}", test.count()));
    }
    job_.report(fmt::format("{} rows are held out for testing, {}; {} has their lines.",
                            test.count(),
                            options_.seed ? "drawn at random from each class" : "the last ones",
                            quote_path(job_.output / kTestLinesFile)));
  }

  void survey(std::size_t index) {
    PreparedColumn& column = preparation_.columns[index];
    const bool is_settled = schema_.is_settled[index];
    const bool needs_survey = column.kind == ColumnKind::kNumerical ||
                              (column.kind == ColumnKind::kCategorical && !options_.like);
    if (is_settled && !needs_survey) return;
    auto& [train, test] = surveys_[index];
    train = Survey::of(tables_, in_split(kTrain, index), missing_);
    if (!is_settled) {
      KindDecision decision =
          decide_kind(tables_, in_split(kTrain, index), column.name, train, missing_);
      column.kind = decision.kind;
      schema_.reasons[index] = std::move(decision.reason);
    }
    if (column.kind == ColumnKind::kNumerical) {
      test = Survey::of(tables_, in_split(kTest, index), missing_);
    }
  }

  /// The mark belongs to a file, so the rows that are held out of one help to tell it.
  void decide_decimal_marks() {
    for (std::size_t file = 0; file < schema_.layouts.size(); ++file) {
      std::vector<DecimalEvidence> evidence(surveys_.size());
      for (const std::size_t split : {kTrain, kTest}) {
        if (splits_[split].file != file) continue;
        for (std::size_t i = 0; i < evidence.size(); ++i)
          evidence[i] += surveys_[i][split].decimals;
      }
      decimals_.push_back(decide_decimals(
          preparation_, {.evidence = evidence,
                         .separator = tables_.layout(file).separator,
                         .given = options_.decimal,
                         .locate = [&](std::size_t row) { return tables_.locate(file, row); }}));
      for (std::size_t i = 0; i < evidence.size() && file == 0 && !options_.like; ++i) {
        preparation_.columns[i].decimal = decimals_[0][i];
      }
    }
  }

  /// Returns a remark on each column.
  std::vector<std::string> write(const LabelEncoder& labels) {
    const CsvWriter writer(workspace_, tables_, splits_, missing_, options_.seed);
    const std::vector<std::size_t> numerical = preparation_.columns_of(ColumnKind::kNumerical);
    const std::vector<std::size_t> categorical = preparation_.columns_of(ColumnKind::kCategorical);
    std::vector<std::string> remarks(surveys_.size());
    parallel_for(job_.threads, remarks.size(), [&](std::size_t i, std::size_t) {
      PreparedColumn& column = preparation_.columns[i];
      const Survey* survey = options_.like ? nullptr : &surveys_[i][kTrain];
      const auto feature_among = [i](const std::vector<std::size_t>& columns) {
        return static_cast<std::size_t>(std::ranges::lower_bound(columns, i) - columns.begin());
      };
      if (column.kind == ColumnKind::kLabel) {
        writer.write_labels(parts(i), labels);
        remarks[i] = remark_on_labels();
      } else if (column.kind == ColumnKind::kNumerical) {
        remarks[i] = writer.write_numbers(feature_among(numerical), column, parts(i),
                                          {decimals_.front()[i], decimals_.back()[i]}, survey);
      } else if (column.kind == ColumnKind::kCategorical) {
        remarks[i] = writer.write_ids(feature_among(categorical), column, parts(i), survey,
                                      options_.frequency_threshold);
      }
    });
    writer.join_numbers(numerical.size());
    const SplitRows& test = splits_[kTest];
    if (test.count() > 0 && test.count() < tables_.rows(test.file)) writer.write_test_lines();
    return remarks;
  }

  [[nodiscard]] std::string remark_on_labels() const {
    const SplitRows& rows = splits_[splits_[kTrain].count() > 0 ? kTrain : kTest];
    return fmt::format(
        "1 is {} ({:.1f}%), 0 is {}", excerpt(preparation_.classes[1]),
        100 * static_cast<double>(rows.labels[1]) / static_cast<double>(rows.count()),
        excerpt(preparation_.classes[0]));
  }

  [[nodiscard]] FeatureSpec spec() const {
    FeatureSpec spec;
    for (const PreparedColumn& column : preparation_.columns) {
      if (column.kind == ColumnKind::kLabel) spec.label = column.name;
      if (column.kind == ColumnKind::kNumerical) spec.numerical.push_back(column.name);
      if (column.kind == ColumnKind::kCategorical) {
        spec.categorical.push_back(
            {.name = column.name, .cardinality = column.vocabulary.values + 1});
      }
    }
    return with_default_layout(std::move(spec));
  }

  const Workspace& workspace_;
  const Job& job_;
  const CsvOptions& options_;
  CsvSchema schema_;
  Preparation& preparation_;
  std::size_t label_;
  MissingMarks missing_;
  CsvTables tables_;
  std::array<SplitRows, 2> splits_;
  /// By column, then by split.
  std::vector<std::array<Survey, 2>> surveys_;
  /// By file, then by column.
  std::vector<std::vector<std::optional<char>>> decimals_;
};

std::string describe(const CsvOptions& options) {
  std::string text = fmt::format(
      "{} {} {} {} {} {} {} {} {} {} {} {}", quote(options.label),
      quote(options.positive.value_or("")), options.format.identity(),
      options.decimal.value_or('?'), options.frequency_threshold, options.seed.has_value(),
      options.seed.value_or(0), options.test_share, options.train.empty(), options.test.empty(),
      options.skip_unlabelled, options.like ? options.like->fingerprint() : "");
  for (const auto* list : {&options.categorical, &options.numerical, &options.ignore}) {
    text += '\n';
    for (const std::string& item : *list) text += quote(item);
  }
  return text;
}

}  // namespace

void prepare_csv(const Job& job, const CsvOptions& options) {
  const CsvSchema schema(options);
  Recipe recipe{.command = "csv", .options = describe(options) + '\n', .inputs = {}};
  for (const std::string& mark : schema.preparation.missing) recipe.options += quote(mark);
  for (const TableLayout& layout : schema.layouts) recipe.inputs.push_back(layout.path);
  prepare(job, recipe, [&](const Workspace& workspace) {
    if (options.like) workspace.stage_vocabularies(*options.like);
    return CsvRun(workspace, options, schema).run();
  });
}

}  // namespace roundel::data
