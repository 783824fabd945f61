#include "data/prepare/criteo.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "core/text.h"
#include "data/prepare/column_writer.h"
#include "data/prepare/criteo_lines.h"
#include "data/prepare/vocabulary.h"
#include "data/refuse.h"
#include "data/split_binary.h"
#include "data/values.h"
#include "data/yaml.h"

namespace roundel::data {
namespace {

constexpr std::int64_t kFirstCategoricalField = 1 + kCriteoNumerical;

using Thresholds = std::array<std::uint64_t, kCriteoCategorical>;

Thresholds parse_thresholds(const std::vector<std::string>& items) {
  std::array<std::optional<std::uint64_t>, kCriteoCategorical> own;
  std::optional<std::uint64_t> common;
  for (const std::string_view item : items) {
    const std::size_t colon = item.find(':');
    const bool is_common = colon == std::string_view::npos;
    const std::int64_t count = parse_integer(trim(item.substr(colon + 1))).value_or(-1);
    const std::int64_t field = parse_integer(trim(item.substr(0, colon))).value_or(-1);
    if (count < 0 ||
        (!is_common && (field < kFirstCategoricalField || field >= std::int64_t{kCriteoFields}))) {
      refuse("a frequency threshold must be N or COLUMN:N, for a column from 14 to 39, but is {}",
             excerpt(item));
    }
    auto& target =
        is_common ? common : own[static_cast<std::size_t>(field - kFirstCategoricalField)];
    if (target) refuse("the frequency threshold {} repeats an earlier one", excerpt(item));
    target = count;
  }
  Thresholds thresholds{};
  for (std::size_t i = 0; i < own.size(); ++i) thresholds[i] = own[i].value_or(common.value_or(15));
  return thresholds;
}

CriteoScale scale_of(const CriteoOptions& options) {
  // Below every value that an integer of Criteo's can give.
  const float distinct = options.logarithm ? -1 : -4;
  return {.logarithm = options.logarithm, .missing = options.match_published ? 0 : distinct};
}

std::vector<SpoolInput> spool_inputs(const CriteoOptions& options) {
  std::vector<SpoolInput> inputs;
  inputs.reserve(options.files.size());
  for (const std::filesystem::path& path : options.files) {
    inputs.push_back(
        {.source = {.path = path},
         .parse = [&path, scale = scale_of(options)](const TextChunk& chunk, Block& block) {
           parse_criteo_lines(path, scale, chunk, block);
         }});
  }
  return inputs;
}

class CriteoRun {
 public:
  CriteoRun(const Workspace& workspace, const CriteoOptions& options, const Thresholds& thresholds)
      : workspace_(workspace),
        options_(options),
        thresholds_(thresholds),
        spool_(workspace, spool_inputs(options)),
        last_(options.files.size() - 1),
        shuffle_(count_train_rows(), options.seed) {}

  [[nodiscard]] Prepared run() const {
    const Job& job = workspace_.job();
    const std::size_t train = shuffle_.starts.back();
    const std::size_t test = spool_.rows(last_) / 2;
    const std::size_t validation = spool_.rows(last_) - test;
    job.report(fmt::format("Parsed {} rows for training, {} for testing and {} for validation.",
                           train, test, validation));
    report_out_of_range();

    std::vector<std::int64_t> cardinalities(kCriteoCategorical);
    parallel_for(job.threads, kCriteoCategorical + 2, [&](std::size_t task, std::size_t) {
      // The numerical column is the longest task, so it goes first.
      const std::size_t column = (task + kCriteoNumericalColumn) % (kCriteoCategorical + 2);
      const Workspace::Notes notes =
          workspace_.once(fmt::format("column-{}", column), [&] { return write_column(column); });
      if (column < kCriteoCategorical) cardinalities[column] = std::stoll(notes.at(0));
    });

    const CriteoScale scale = scale_of(options_);
    std::string details = fmt::format(
        "rows: {{train: {}, test: {}, validation: {}}}\nseed: {}\n"
        "numerical: {{transform: {}, missing: {}}}\nvocabularies_count_last_file: "
        "{}\ncategorical:\n",
        train, test, validation, options_.seed, scale.logarithm ? "ln(x + 3)" : "none",
        yaml_real(scale.missing), options_.match_published);
    std::string list;
    for (std::size_t i = 0; i < kCriteoCategorical; ++i) {
      details += fmt::format("- {{column: {}, frequency_threshold: {}, vocabulary: {}}}\n",
                             i + kFirstCategoricalField, thresholds_[i], vocabulary_file(i));
      list += fmt::format("{}{}", i == 0 ? "" : ",", cardinalities[i]);
    }
    job.report("Cardinalities: " + list);
    return {.spec = default_spec(cardinalities, kCriteoNumerical), .details = details};
  }

 private:
  [[nodiscard]] std::size_t count_train_rows() const {
    std::size_t rows = 0;
    for (std::size_t input = 0; input <= last_; ++input) {
      const std::string file = quote_path(options_.files[input]);
      if (spool_.rows(input) == 0) refuse("{} has no rows", file);
      if (input < last_) rows += spool_.rows(input);
      if (input == last_ && spool_.rows(input) < 2) {
        refuse("{} has one row, which cannot be halved into test and validation splits", file);
      }
    }
    return rows;
  }

  void report_out_of_range() const {
    std::uint64_t count = 0;
    for (std::size_t input = 0; input <= last_; ++input) {
      spool_.scan(input, kCriteoOutOfRangeColumn, [&](std::size_t, std::string_view bytes) {
        count += load<std::uint64_t>(&bytes.front());
      });
    }
    if (count == 0) return;
    workspace_.job().report(
        options_.logarithm
            ? fmt::format("{} numbers of -3 or less have no logarithm, and count as missing.",
                          count)
            : fmt::format("{} numbers exceed half precision, and are clamped to 65504.", count));
  }

  /// Writes a column's three files. `encode` turns a block's bytes into those of the file.
  template <typename Encode>
  void write_splits(std::size_t column, std::string_view name, std::size_t row_bytes,
                    Encode encode) const {
    const auto path = [&](std::string_view split) {
      return workspace_.staged(std::filesystem::path(split) / name);
    };
    ColumnWriter train(path("train"), row_bytes, &shuffle_);
    for (std::size_t input = 0; input < last_; ++input) {
      spool_.scan(input, column, [&](std::size_t rows, std::string_view bytes) {
        train.append(encode(rows, bytes));
      });
    }
    ColumnWriter test(path("test"), row_bytes);
    ColumnWriter validation(path("validation"), row_bytes);
    std::size_t test_bytes = spool_.rows(last_) / 2 * row_bytes;
    spool_.scan(last_, column, [&](std::size_t rows, std::string_view bytes) {
      const std::span<const std::byte> encoded = encode(rows, bytes);
      const std::size_t head = std::min(test_bytes, encoded.size());
      test.append(encoded.first(head));
      validation.append(encoded.subspan(head));
      test_bytes -= head;
    });
    for (ColumnWriter* writer : {&train, &test, &validation}) writer->finish();
  }

  [[nodiscard]] Workspace::Notes write_column(std::size_t column) const {
    if (column < kCriteoCategorical) return {std::to_string(write_categorical(column))};
    const bool is_label = column == kCriteoLabelColumn;
    write_splits(
        column, is_label ? kLabelFile : kNumericalFile,
        is_label ? 1 : kCriteoNumerical * kHalfBytes,
        [](std::size_t, std::string_view bytes) { return std::as_bytes(std::span(bytes)); });
    return {};
  }

  [[nodiscard]] std::int64_t write_categorical(std::size_t feature) const {
    Vocabulary vocabulary;
    CriteoValues values;
    const std::size_t counted = options_.match_published ? last_ + 1 : last_;
    for (std::size_t input = 0; input < counted; ++input) {
      spool_.scan(input, feature, [&](std::size_t rows, std::string_view bytes) {
        values.decode(rows, bytes);
        vocabulary.count(values.keys);
        for (const CriteoValues::Text& text : values.texts) vocabulary.count(text.value);
      });
    }
    const std::int64_t cardinality =
        vocabulary.freeze(thresholds_[feature], workspace_.staged(vocabulary_file(feature)));

    const std::size_t id_bytes = id_bytes_for(cardinality);
    std::vector<std::int32_t> ids;
    std::vector<std::byte> encoded;
    write_splits(feature, categorical_file(feature), id_bytes,
                 [&](std::size_t rows, std::string_view bytes) {
                   values.decode(rows, bytes);
                   ids.resize(rows);
                   vocabulary.look_up(values.keys, ids);
                   for (const CriteoValues::Text& text : values.texts) {
                     ids[text.row] = vocabulary.look_up(text.value);
                   }
                   encoded.resize(rows * id_bytes);
                   encode_ids(ids, id_bytes, encoded.data());
                   return std::span<const std::byte>(encoded);
                 });
    return cardinality;
  }

  const Workspace& workspace_;
  const CriteoOptions& options_;
  Thresholds thresholds_;
  Spool spool_;
  std::size_t last_;
  Shuffle shuffle_;
};

/// A shell expands `day_*` so that day_9 follows day_23, and would become the test split.
void refuse_alphabetical_order(const std::vector<std::filesystem::path>& files) {
  if (files.size() < 3 || !std::ranges::is_sorted(files)) return;
  const auto latest = std::ranges::max_element(files, [](const auto& left, const auto& right) {
    return strverscmp(left.c_str(), right.c_str()) < 0;
  });
  if (*latest == files.back()) return;
  refuse(
      "the files are in alphabetical order, so the test split would come from {} and not from {}; "
      "list them by number, as in day_{{0..23}}, or to test on that file all the same, list the "
      "others in another order",
      quote_path(files.back()), quote_path(*latest));
}

}  // namespace

void prepare_criteo(const Job& job, const CriteoOptions& options) {
  if (options.files.size() < 2) {
    refuse("give at least two files: the last supplies the test split, and the others training");
  }
  refuse_alphabetical_order(options.files);
  const Thresholds thresholds = parse_thresholds(options.frequency_threshold);
  Recipe recipe{
      .command = "criteo",
      .options = fmt::format("{} {} {}", options.logarithm, options.match_published, options.seed),
      .inputs = options.files};
  for (const std::uint64_t threshold : thresholds) recipe.options += fmt::format(" {}", threshold);
  prepare(job, recipe, [&](const Workspace& workspace) {
    job.report(fmt::format("The test split comes from {}.", quote_path(options.files.back())));
    return CriteoRun(workspace, options, thresholds).run();
  });
}

}  // namespace roundel::data
