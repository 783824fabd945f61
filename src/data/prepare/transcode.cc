#include "data/prepare/transcode.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "data/prepare/csv_tables.h"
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

/// The spec's files, and where each feature lies in them.
struct Inputs {
  Inputs(const FeatureSpec& spec, const fs::path& directory) {
    for (const Split split : kSplits) {
      for (const Chunk& chunk : spec.chunks(split)) {
        for (std::size_t i = 0; i < chunk.features.size(); ++i) {
          columns[{split, chunk.features[i]}] = {.file = layouts.size(), .index = i};
        }
        layouts.push_back(detect_layout(
            directory / chunk.file,
            {.names = chunk.features, .may_have_one_column = chunk.features.size() == 1}));
        if (layouts.back().filled_width > chunk.features.size() ||
            layouts.back().width < chunk.features.size()) {
          refuse("{}, line {}: expected {} fields, but found {}", quote_path(layouts.back().path),
                 layouts.back().first_line, chunk.features.size(), layouts.back().width);
        }
      }
    }
  }

  std::vector<TableLayout> layouts;
  std::map<std::pair<Split, std::string>, CsvColumn> columns;
};

class TranscodeRun {
 public:
  TranscodeRun(const Workspace& workspace, const FeatureSpec& spec, const Inputs& inputs)
      : workspace_(workspace), spec_(spec), inputs_(inputs), tables_(workspace, inputs.layouts) {}

  [[nodiscard]] Prepared run() const {
    const Job& job = workspace_.job();
    check_rows();
    const std::size_t tables = spec_.categorical.size();
    std::vector<std::int64_t> cardinalities(tables);
    parallel_for(
        job.threads, tables + spec_.numerical.size() + 1, [&](std::size_t task, std::size_t) {
          const Workspace::Notes notes =
              workspace_.once(fmt::format("column-{}", task), [&] { return write_column(task); });
          if (task < tables) cardinalities[task] = std::stoll(notes.at(0));
        });
    if (!spec_.numerical.empty()) {
      parallel_for(job.threads, 2, [&](std::size_t i, std::size_t) { join_numerical(kSplits[i]); });
    }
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

  [[noreturn]] void refuse_cell(CsvColumn column, std::size_t row, const std::string& name,
                                std::string_view cell, std::string_view expected) const {
    refuse("{}: {} must be {}, but is {}", tables_.locate(column.file, row), excerpt(name),
           expected, excerpt(cell));
  }

  [[nodiscard]] Workspace::Notes write_column(std::size_t task) const {
    const std::size_t tables = spec_.categorical.size();
    if (task < tables) return {std::to_string(write_ids(task))};
    for (const Split split : kSplits) {
      if (task - tables < spec_.numerical.size()) {
        write_numerical(split, task - tables);
      } else {
        write_labels(split);
      }
    }
    return {};
  }

  [[nodiscard]] std::int64_t write_ids(std::size_t index) const {
    const CategoricalFeature& feature = spec_.categorical[index];
    const std::int64_t limit = feature.cardinality == 0 ? kMaxCardinality : feature.cardinality;
    const auto id_of = [&](CsvColumn column, std::size_t row, std::string_view cell) {
      const double id = parse_real(cell).value_or(-1);
      if (id < 0 || id >= static_cast<double>(limit) || id != std::floor(id)) {
        refuse_cell(column, row, feature.name, cell, fmt::format("an id from 0 to {}", limit - 1));
      }
      return static_cast<std::int32_t>(id);
    };
    std::int64_t cardinality = feature.cardinality;
    for (const Split split : kSplits) {
      if (feature.cardinality != 0) break;
      const CsvColumn column = column_of(split, feature.name);
      tables_.for_each(column, [&](std::size_t row, std::string_view cell) {
        cardinality = std::max(cardinality, std::int64_t{id_of(column, row, cell)} + 1);
      });
    }
    for (const Split split : kSplits) {
      const CsvColumn column = column_of(split, feature.name);
      tables_.write(
          column, {staged(split, categorical_file(index)), id_bytes_for(cardinality)},
          [&](std::size_t row, std::string_view cell) { return id_of(column, row, cell); });
    }
    return cardinality;
  }

  void write_numerical(Split split, std::size_t index) const {
    const std::string& name = spec_.numerical[index];
    const CsvColumn column = column_of(split, name);
    tables_.write(
        column, {halves(split, index), kHalfBytes}, [&](std::size_t row, std::string_view cell) {
          const double value = parse_real(cell).value_or(kHalfOverflow);
          if (std::abs(value) >= kHalfOverflow) {
            refuse_cell(column, row, name, cell,
                        "a plain number from -65504 to 65504, the range of half precision");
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

  void write_labels(Split split) const {
    const CsvColumn column = column_of(split, spec_.label);
    tables_.write(column, {staged(split, kLabelFile), 1},
                  [&](std::size_t row, std::string_view cell) {
                    std::optional<double> value = parse_real(cell);
                    if (!value) value = parse_real(label_class(cell));
                    if (!value) refuse_cell(column, row, spec_.label, cell, "a number");
                    return *value == 0 ? 0 : 1;
                  });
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
  const Inputs& inputs_;
  CsvTables tables_;
};

}  // namespace

void transcode(const Job& job, const fs::path& input_spec, const std::string& output_spec_name) {
  const FeatureSpec spec = load_feature_spec(input_spec, SpecUse::kCsv);
  const Inputs inputs(spec, input_spec.parent_path());
  Recipe recipe{
      .command = "transcode", .options = "", .inputs = {input_spec}, .spec_file = output_spec_name};
  for (const TableLayout& layout : inputs.layouts) recipe.inputs.push_back(layout.path);
  prepare(job, recipe,
          [&](const Workspace& workspace) { return TranscodeRun(workspace, spec, inputs).run(); });
}

}  // namespace roundel::data
