#include "data/prepare/transcode.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "data/encoding/decimal_marks.h"
#include "data/prepare/label_classes.h"
#include "data/prepare/transcode_inputs.h"
#include "data/real.h"
#include "data/refuse.h"
#include "data/split_binary.h"
#include "data/table/cells.h"
#include "data/values.h"

namespace roundel::data {
namespace {

namespace fs = std::filesystem;

/// From here on, a value rounds to infinity in half precision.
constexpr float kHalfOverflow = 65520;

class TranscodeRun {
 public:
  TranscodeRun(const Workspace& workspace, const FeatureSpec& spec, const TranscodeInputs& inputs,
               std::optional<char> decimal)
      : workspace_(workspace),
        spec_(spec),
        inputs_(inputs),
        decimal_(decimal),
        tables_(workspace, inputs.layouts) {}

  [[nodiscard]] Prepared run() const {
    const Job& job = workspace_.job();
    check_rows();
    const std::size_t tables = spec_.categorical.size();
    std::vector<std::int64_t> cardinalities(tables);
    std::string remark;
    parallel_for(
        job.threads, tables + spec_.numerical.size() + 1, [&](std::size_t task, std::size_t) {
          const Workspace::Notes notes =
              workspace_.once(fmt::format("column-{}", task), [&] { return write_column(task); });
          if (task < tables) cardinalities[task] = std::stoll(notes.at(0));
          if (task == tables + spec_.numerical.size()) remark = notes.at(0);
        });
    if (!spec_.numerical.empty()) {
      parallel_for(job.threads, 2, [&](std::size_t i, std::size_t) { join_numerical(kSplits[i]); });
    }
    job.report(remark);
    job.report(fmt::format("Converted {} rows for training and {} for testing.",
                           rows(Split::kTrain), rows(Split::kTest)));
    return {.spec = default_spec(cardinalities, spec_.numerical.size()),
            .details = fmt::format("rows: {{train: {}, test: {}}}\n", rows(Split::kTrain),
                                   rows(Split::kTest))};
  }

 private:
  [[nodiscard]] CsvColumn column_of(Split split, const std::string& name) const {
    return inputs_.columns.at({split, name});
  }

  [[nodiscard]] std::size_t rows(Split split) const {
    return tables_.rows(column_of(split, spec_.label).file);
  }

  void check_rows() const {
    for (const TableLayout& layout : inputs_.layouts) {
      if (layout.title_rows == 0) continue;
      workspace_.job().report(fmt::format("{}: the numbers begin on line {}.",
                                          quote_path(layout.path), layout.first_line));
    }
    for (const auto& [feature, column] : inputs_.columns) {
      if (tables_.rows(column.file) == rows(feature.first)) continue;
      refuse("{} ends after {} rows, but {} after {}: one of the two is truncated",
             quote_path(tables_.layout(column.file).path), tables_.rows(column.file),
             quote_path(tables_.layout(column_of(feature.first, spec_.label).file).path),
             rows(feature.first));
    }
  }

  [[nodiscard]] fs::path staged(Split split, std::string_view name) const {
    return workspace_.staged(fs::path(name_of(split)) / name);
  }

  [[nodiscard]] fs::path halves(Split split, std::size_t feature) const {
    return workspace_.scratch(fmt::format("numerical-{}-{}", name_of(split), feature));
  }

  [[noreturn]] static void refuse_cell(const std::string& name, std::string_view cell,
                                       std::string_view expected) {
    throw BadCell(fmt::format("{} must be {}, but is {}", excerpt(name), expected, excerpt(cell)));
  }

  [[nodiscard]] Workspace::Notes write_column(std::size_t task) const {
    const std::size_t tables = spec_.categorical.size();
    if (task < tables) return {std::to_string(write_ids(task))};
    if (task == tables + spec_.numerical.size()) return {write_labels()};
    for (const Split split : kSplits) write_numerical(split, task - tables);
    return {};
  }

  [[nodiscard]] std::int64_t write_ids(std::size_t index) const {
    const CategoricalFeature& feature = spec_.categorical[index];
    const std::int64_t limit = feature.cardinality == 0 ? kMaxCardinality : feature.cardinality;
    const auto id_of = [&](std::string_view cell) {
      std::optional<double> number = parse_real(cell);
      if (!number) number = parse_real(id_digits(cell).value_or(""));
      const double id = number.value_or(-1);
      if (id < 0 || id >= static_cast<double>(limit) || id != std::floor(id)) {
        refuse_cell(feature.name, cell, fmt::format("an id from 0 to {}", limit - 1));
      }
      return static_cast<std::int32_t>(id);
    };
    std::int64_t cardinality = feature.cardinality;
    for (const Split split : kSplits) {
      if (feature.cardinality != 0) break;
      const CsvColumn column = column_of(split, feature.name);
      tables_.for_each(column, [&](std::size_t, std::string_view cell) {
        cardinality = std::max(cardinality, std::int64_t{id_of(cell)} + 1);
      });
    }
    for (const Split split : kSplits) {
      const CsvColumn column = column_of(split, feature.name);
      tables_.write(column, {staged(split, categorical_file(index)), id_bytes_for(cardinality)},
                    id_of);
    }
    return cardinality;
  }

  [[nodiscard]] char decimal_mark(CsvColumn column, const std::string& name) const {
    DecimalEvidence evidence;
    bool has_comma = false;
    tables_.for_each(column, [&](std::size_t, std::string_view cell) {
      has_comma = has_comma || cell.find(',') != std::string_view::npos;
    });
    // Here "1.234" is what it is to a program, whatever the separator.
    if (!has_comma) return decimal_.value_or('.');
    tables_.for_each(column,
                     [&](std::size_t row, std::string_view cell) { evidence.add(cell, row); });
    const DecimalClues clues{
        .evidence = {&evidence, 1},
        .separator = tables_.layout(column.file).separator,
        .given = decimal_,
        .locate = [&](std::size_t row) { return tables_.locate(column.file, row); }};
    return decide_decimals({.columns = {{.name = name, .kind = ColumnKind::kNumerical}}}, clues)[0]
        .value_or('.');
  }

  void write_numerical(Split split, std::size_t index) const {
    const std::string& name = spec_.numerical[index];
    const CsvColumn column = column_of(split, name);
    const char decimal = decimal_mark(column, name);
    tables_.write(column, {halves(split, index), kHalfBytes}, [&](std::string_view cell) {
      const double value = parse_number(cell, decimal).value_or(kHalfOverflow);
      if (std::abs(value) >= kHalfOverflow) {
        refuse_cell(name, cell, "a plain number from -65504 to 65504, the range of half precision");
      }
      return round_to_odd(value);
    });
  }

  /// A float from which rounding to half precision gives what rounding the double would.
  static float round_to_odd(double value) {
    auto nearest = static_cast<float>(value);
    if (nearest == value || std::bit_cast<std::uint32_t>(nearest) % 2 == 1) return nearest;
    return std::nextafter(nearest, value > nearest ? HUGE_VALF : -HUGE_VALF);
  }

  /// Of a label with more than two values. NVIDIA's rule, that all but 0 is 1, is for counts and
  /// ratings. It does not cover a split without zeros, or -1 beside 0 and 1.
  void check_labels_are_amounts(const LabelClasses& classes, const std::string& third) const {
    bool is_covered = true;
    bool has_only_signs = true;
    for (const Split split : kSplits) {
      std::set<double> values;
      tables_.for_each(column_of(split, spec_.label), [&](std::size_t, std::string_view cell) {
        const std::optional<double> value = parse_real(label_class(cell));
        is_covered = is_covered && value;
        has_only_signs = has_only_signs && (value == -1 || value == 0 || value == 1);
        if (value && (value == 0 || values.size() < 2)) values.insert(*value);
      });
      is_covered =
          is_covered && (values.contains(0) || (split == Split::kTest && values.size() == 1));
    }
    if (is_covered && !has_only_signs) return;
    refuse(
        "{} is neither {} nor {}; a label must have two values, or be an amount that is 0 in the "
        "negative rows",
        third, excerpt(classes.name(0)), excerpt(classes.name(1)));
  }

  /// The negative and the positive label; nothing if all but 0 is 1.
  [[nodiscard]] std::optional<std::array<std::string, 2>> find_classes() const {
    LabelClasses classes;
    std::string third;
    for (const Split split : kSplits) {
      const CsvColumn column = column_of(split, spec_.label);
      tables_.for_each(column, [&](std::size_t row, std::string_view cell) {
        if (is_missing_number(cell) || (cell.ends_with('.') && label_class(cell).empty()))
          throw BadCell("the label is missing");
        if (!classes.add(cell) && third.empty()) {
          third = fmt::format("{}: the label {}", tables_.locate(column.file, row), excerpt(cell));
        }
      });
    }
    if (!third.empty()) {
      check_labels_are_amounts(classes, third);
      return std::nullopt;
    }
    const std::string first = label_class(classes.name(0));
    if (classes.size() == 1) {
      if (first == "0" || first == "1") return std::nullopt;
      refuse("every label is {}, which could be either class; write it as 0 or 1",
             excerpt(classes.name(0)));
    }
    // Beside a 0, even -1 is the positive class.
    if (first == "0") return classes.ordered(classes.name(1));
    return classes.ordered(label_class(classes.name(1)) == "0" ? std::optional(classes.name(0))
                                                               : std::nullopt);
  }

  /// Returns a line for the user.
  [[nodiscard]] std::string write_labels() const {
    const std::optional<std::array<std::string, 2>> classes = find_classes();
    const MissingMarks missing;
    const LabelEncoder encode(classes.value_or(Preparation().classes), missing);
    for (const Split split : kSplits) {
      tables_.write(column_of(split, spec_.label), {staged(split, kLabelFile), 1},
                    [&](std::string_view cell) {
                      if (classes) return encode(cell).value_or(0);
                      return label_class(cell) == "0" ? 0 : 1;
                    });
    }
    if (!classes) return "Every label other than 0 is 1.";
    return fmt::format("The label {} is 1, and {} is 0.", excerpt((*classes)[1]),
                       excerpt((*classes)[0]));
  }

  void join_numerical(Split split) const {
    workspace_.once(fmt::format("numerical-{}", name_of(split)), [&] {
      std::vector<fs::path> paths;
      paths.reserve(spec_.numerical.size());
      for (std::size_t i = 0; i < spec_.numerical.size(); ++i) paths.push_back(halves(split, i));
      interleave(paths, rows(split), {staged(split, kNumericalFile), paths.size() * kHalfBytes});
      return Workspace::Notes();
    });
  }

  const Workspace& workspace_;
  const FeatureSpec& spec_;
  const TranscodeInputs& inputs_;
  std::optional<char> decimal_;
  CsvTables tables_;
};

}  // namespace

void transcode(const Job& job, const fs::path& input_spec, const std::string& output_spec_name,
               const TranscodeOptions& options) {
  const FeatureSpec spec = load_feature_spec(input_spec, SpecUse::kCsv);
  const TranscodeInputs inputs(spec, input_spec.parent_path(), options.format);
  Recipe recipe{.command = "transcode",
                .options = options.format.identity() + options.decimal.value_or('?'),
                .inputs = {input_spec},
                .spec_file = output_spec_name};
  for (const TableLayout& layout : inputs.layouts) recipe.inputs.push_back(layout.path);
  prepare(job, recipe, [&](const Workspace& workspace) {
    return TranscodeRun(workspace, spec, inputs, options.decimal).run();
  });
}

}  // namespace roundel::data
