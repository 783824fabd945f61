#include "data/prepare/criteo.h"

#include <algorithm>
#include <array>
#include <deque>
#include <optional>

#include "core/text.h"
#include "data/encoding/vocabulary.h"
#include "data/prepare/column_writer.h"
#include "data/prepare/criteo_lines.h"
#include "data/prepare/row_split.h"
#include "data/refuse.h"
#include "data/split_binary.h"
#include "data/values.h"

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
  if (options.like) return options.like->criteo_scale;
  // Below every value that an integer of Criteo's can give.
  const float distinct = options.logarithm ? -1 : -4;
  return {.logarithm = options.logarithm, .missing = options.match_published ? 0 : distinct};
}

std::vector<SpoolInput> spool_inputs(const CriteoOptions& options) {
  std::vector<SpoolInput> inputs;
  inputs.reserve(options.files.size());
  for (const std::filesystem::path& path : options.files) {
    inputs.push_back(
        {.source = {.path = path, .encoding = options.encoding},
         .parse = [&path, scale = scale_of(options)](const TextChunk& chunk, Block& block) {
           parse_criteo_lines(path, scale, chunk, block);
         }});
  }
  return inputs;
}

template <typename Numbers>
std::string joined(const Numbers& numbers) {
  std::string text;
  for (const auto number : numbers) text += fmt::format("{}{}", text.empty() ? "" : ",", number);
  return text;
}

class CriteoRun {
 public:
  CriteoRun(const Workspace& workspace, const CriteoOptions& options, const Thresholds& thresholds)
      : workspace_(workspace),
        options_(options),
        thresholds_(thresholds),
        spool_(workspace, spool_inputs(options)),
        rows_(count_rows()),
        shuffle_(rows_[kTrain], options.seed) {}

  [[nodiscard]] Prepared run() const {
    const Job& job = workspace_.job();
    const auto [train, test, validation] = rows_;
    job.report(fmt::format("Parsed {} rows for training, {} for testing and {} for validation.",
                           train, test, validation));
    report_out_of_range();

    Preparation preparation =
        options_.like.value_or(Preparation{.input = Preparation::Input::kCriteo,
                                           .columns = criteo_columns(),
                                           .criteo_scale = scale_of(options_)});
    std::vector<std::int64_t> cardinalities(kCriteoCategorical);
    std::vector<std::int64_t> unknown(kCriteoCategorical);
    parallel_for(job.threads, kCriteoCategorical + 2, [&](std::size_t task, std::size_t) {
      // The numerical column is the longest task, so it goes first.
      const std::size_t column = (task + kCriteoNumericalColumn) % (kCriteoCategorical + 2);
      const Workspace::Notes notes =
          workspace_.once(fmt::format("column-{}", column), [&] { return write_column(column); });
      if (column >= kCriteoCategorical) return;
      const auto digest = VocabularyDigest::of_file(workspace_.staged(vocabulary_file(column)));
      preparation.columns[kFirstCategoricalField + column].vocabulary = digest;
      cardinalities[column] = digest.values + 1;
      unknown[column] = std::stoll(notes.at(0));
    });
    job.report("Cardinalities: " + joined(cardinalities));
    if (options_.like) job.report("Unknown values, which get id 0: " + joined(unknown));

    std::string details = fmt::format("rows: {{train: {}, test: {}, validation: {}}}\nseed: {}\n",
                                      train, test, validation, options_.seed);
    if (!options_.like) {
      details += fmt::format("vocabularies_count_last_file: {}\nfrequency_thresholds: [{}]\n",
                             options_.match_published, joined(thresholds_));
    }
    return {.spec = default_spec(cardinalities, kCriteoNumerical),
            .details = details + preparation.to_yaml()};
  }

 private:
  /// The rows of all files, in their order, are the training, the test and the validation split.
  using SplitSizes = std::array<std::size_t, 3>;

  [[nodiscard]] SplitSizes count_rows() const {
    std::size_t rows = 0;
    for (std::size_t input = 0; input < options_.files.size(); ++input) {
      if (spool_.rows(input) == 0) refuse("{} has no rows", quote_path(options_.files[input]));
      rows += spool_.rows(input);
    }
    const std::size_t last = spool_.rows(options_.files.size() - 1);
    const bool is_alone = options_.files.size() == 1;
    const double share = options_.test_share.value_or(0.1);
    if (last < 2 && (!is_alone || (share > 0 && share < 1))) {
      refuse("{} has one row, which cannot be divided into {} splits",
             quote_path(options_.files.back()),
             is_alone ? "training and test" : "test and validation");
    }
    if (!is_alone) return {rows - last, last / 2, last - last / 2};
    const std::size_t test = share_of(rows, share);
    return {rows - test, test, 0};
  }

  /// Calls `visit(rows, bytes)` on a column's blocks in all files, in order.
  void scan(std::size_t column,
            const std::function<void(std::size_t, std::string_view)>& visit) const {
    for (std::size_t input = 0; input < options_.files.size(); ++input) {
      spool_.scan(input, column, visit);
    }
  }

  void report_out_of_range() const {
    std::uint64_t count = 0;
    scan(kCriteoOutOfRangeColumn, [&](std::size_t, std::string_view bytes) {
      count += load<std::uint64_t>(&bytes.front());
    });
    if (count == 0) return;
    workspace_.job().report(
        scale_of(options_).logarithm
            ? fmt::format("{} numbers of -3 or less have no logarithm, and count as missing.",
                          count)
            : fmt::format("{} numbers exceed half precision, and are clamped to 65504.", count));
  }

  /// Writes a column's file in each split. `encode` turns a block's bytes into those of the file.
  template <typename Encode>
  void write_splits(std::size_t column, std::string_view name, std::size_t row_bytes,
                    Encode encode) const {
    const auto path = [&](std::string_view split) {
      return workspace_.staged(std::filesystem::path(split) / name);
    };
    std::deque<ColumnWriter> writers;
    writers.emplace_back(path("train"), row_bytes, &shuffle_);
    writers.emplace_back(path("test"), row_bytes);
    if (rows_.back() > 0) writers.emplace_back(path("validation"), row_bytes);
    SplitSizes left = rows_;
    scan(column, [&](std::size_t rows, std::string_view bytes) {
      std::span<const std::byte> encoded = encode(rows, bytes);
      for (std::size_t split = 0; split < writers.size(); ++split) {
        const std::size_t taken = std::min(left[split], encoded.size() / row_bytes);
        if (taken > 0) writers[split].append(encoded.first(taken * row_bytes));
        encoded = encoded.subspan(taken * row_bytes);
        left[split] -= taken;
      }
    });
    for (ColumnWriter& writer : writers) writer.finish();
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

  [[nodiscard]] Vocabulary count_values(std::size_t feature) const {
    Vocabulary vocabulary;
    CriteoValues values;
    std::size_t left = options_.match_published ? SIZE_MAX : rows_[kTrain];
    scan(feature, [&](std::size_t rows, std::string_view bytes) {
      const std::size_t counted = std::min(rows, left);
      if (counted == 0) return;
      left -= counted;
      values.decode(rows, bytes);
      vocabulary.count(std::span(values.keys).first(counted));
      for (const CriteoValues::Text& text : values.texts) {
        if (text.row < counted) vocabulary.count(text.value);
      }
    });
    return vocabulary;
  }

  /// Returns how many values a model's vocabulary lacked.
  [[nodiscard]] std::size_t write_categorical(std::size_t feature) const {
    const std::filesystem::path file = workspace_.staged(vocabulary_file(feature));
    const PreparedColumn* known =
        options_.like ? &options_.like->columns[kFirstCategoricalField + feature] : nullptr;
    Vocabulary vocabulary =
        known != nullptr ? Vocabulary::read(file, *known, true) : count_values(feature);
    const std::int64_t cardinality = known != nullptr
                                         ? known->vocabulary.values + 1
                                         : vocabulary.freeze(thresholds_[feature], file);

    CriteoValues values;
    std::size_t unknown = 0;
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
                     unknown += ids[text.row] == 0 ? 1 : 0;
                   }
                   for (std::size_t row = 0; known != nullptr && row < rows; ++row) {
                     unknown += ids[row] == 0 && values.keys[row] != 0 ? 1 : 0;
                   }
                   encoded.resize(rows * id_bytes);
                   encode_ids(ids, id_bytes, encoded.data());
                   return std::span<const std::byte>(encoded);
                 });
    return unknown;
  }

  const Workspace& workspace_;
  const CriteoOptions& options_;
  Thresholds thresholds_;
  Spool spool_;
  SplitSizes rows_;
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

void leave_out_unlabelled_files(const Job& job, CriteoOptions& options) {
  if (options.files.empty()) refuse("give the files of the logs");
  const auto lacks_labels = [&](const std::filesystem::path& path) {
    if (!is_unlabelled({.path = path, .encoding = options.encoding})) return false;
    job.report(fmt::format("{} has no labels, and is left out; `roundel predict` scores it.",
                           quote_path(path)));
    return true;
  };
  std::erase_if(options.files, lacks_labels);
  if (options.files.empty()) {
    refuse("no file has labels: the lines have {} fields, not {}", kCriteoFields - 1,
           kCriteoFields);
  }
  if (options.files.size() > 1 && options.test_share) {
    refuse("--test_share has no use with several files: the last one supplies the test split");
  }
}

void check_agreement(const CriteoOptions& options, const Preparation& model) {
  const bool logarithm_differs = !options.logarithm && model.criteo_scale.logarithm;
  if (logarithm_differs || (options.match_published && model.criteo_scale.missing != 0)) {
    refuse("--{} contradicts --like: {} was prepared without it",
           logarithm_differs ? "no_numeric_log_col" : "match_published",
           quote_path(model.directory));
  }
}

}  // namespace

void prepare_criteo(const Job& job, CriteoOptions options) {
  leave_out_unlabelled_files(job, options);
  if (options.like) check_agreement(options, *options.like);
  refuse_alphabetical_order(options.files);
  const Thresholds thresholds = parse_thresholds(options.frequency_threshold);
  Recipe recipe{.command = "criteo",
                .options = fmt::format(
                    "{} {} {} {} {} {}", options.logarithm, options.match_published, options.seed,
                    options.test_share.value_or(-1), quote(options.encoding.value_or("")),
                    options.like ? options.like->fingerprint() : ""),
                .inputs = options.files};
  for (const std::uint64_t threshold : thresholds) recipe.options += fmt::format(" {}", threshold);
  prepare(job, recipe, [&](const Workspace& workspace) {
    if (options.like) workspace.stage_vocabularies(*options.like);
    job.report(fmt::format("The test split comes from {}{}.",
                           options.files.size() == 1 ? "the end of " : "",
                           quote_path(options.files.back())));
    return CriteoRun(workspace, options, thresholds).run();
  });
}

}  // namespace roundel::data
