#include "data/prepare/csv_writer.h"

#include <utility>

#include "data/prepare/csv_report.h"
#include "data/real.h"
#include "data/refuse.h"
#include "data/split_binary.h"
#include "data/values.h"

namespace roundel::data {

CsvWriter::CsvWriter(const Workspace& workspace, const CsvTables& tables,
                     const std::array<SplitRows, 2>& splits, const MissingMarks& missing,
                     std::optional<std::uint64_t> seed)
    : workspace_(workspace), tables_(tables), splits_(splits), missing_(missing) {
  if (seed) shuffle_.emplace(splits[kTrain].count(), *seed);
}

ColumnWriter CsvWriter::writer(std::size_t split, std::string_view name,
                               std::size_t row_bytes) const {
  return {workspace_.staged(std::filesystem::path(name_of(kSplits[split])) / name), row_bytes,
          split == kTrain && shuffle_ ? &*shuffle_ : nullptr};
}

std::filesystem::path CsvWriter::halves(std::size_t split, std::size_t feature) const {
  return workspace_.scratch(fmt::format("numerical-{}-{}", split, feature));
}

void CsvWriter::write_labels(const Parts& parts, const LabelEncoder& encode) const {
  workspace_.once("label", [&] {
    for (const std::size_t split : {kTrain, kTest}) {
      tables_.write(parts[split], writer(split, kLabelFile, 1),
                    [&](std::string_view cell) { return encode(cell).value_or(0); });
    }
    return Workspace::Notes();
  });
}

std::string CsvWriter::write_numbers(std::size_t feature, PreparedColumn& column,
                                     const Parts& parts,
                                     const std::array<std::optional<char>, 2>& decimals,
                                     const Survey* survey) const {
  Normalization& scale = column.normalization;
  const std::array statistics{&scale.centre, &scale.spread, &scale.mean, &scale.deviation};
  const Workspace::Notes notes = workspace_.once(fmt::format("numbers-{}", feature), [&] {
    if (survey != nullptr) {
      const NumberEncoder encode(column, decimals[kTrain], missing_);
      const auto values = [&](const std::function<void(double)>& take) {
        tables_.for_each(parts[kTrain], [&](std::size_t, std::string_view cell) {
          if (const std::optional<double> x = encode.read(cell)) take(*x);
        });
      };
      scale = fit_normalization(values, survey->values);
    }
    std::size_t absent = 0;
    for (const std::size_t split : {kTrain, kTest}) {
      const NumberEncoder encode(column, decimals[split], missing_);
      tables_.write(parts[split], {halves(split, feature), kHalfBytes}, [&](std::string_view cell) {
        const std::optional<double> x = encode.read(cell);
        absent += x ? 0 : 1;
        return encode.normalize(x);
      });
    }
    Workspace::Notes result{fmt::format(
        "median {:.6g}, spread {:.6g}{}{}", scale.centre, scale.spread,
        decimals[kTrain] == ',' ? ", decimal comma" : "", remark_on(absent, "missing"))};
    for (const double* value : statistics) result.push_back(fmt::format("{}", *value));
    return result;
  });
  for (std::size_t i = 0; i < statistics.size(); ++i) {
    *statistics[i] = parse_real(notes.at(1 + i)).value_or(0);
  }
  return notes[0];
}

Vocabulary CsvWriter::count_values(CsvColumn column, const Survey& survey) const {
  Vocabulary vocabulary;
  const bool respells = survey.identifiers.has_mixed_spellings();
  tables_.for_each(column, [&](std::size_t, std::string_view cell) {
    if (missing_.category(cell)) return;
    const std::optional<std::string> digits = respells ? whole_number(cell) : std::nullopt;
    vocabulary.count(digits ? *digits : cell);
  });
  return vocabulary;
}

std::string CsvWriter::write_ids(std::size_t feature, PreparedColumn& column, const Parts& parts,
                                 const Survey* survey, std::uint64_t threshold) const {
  const std::filesystem::path file = workspace_.staged(vocabulary_file(feature));
  const Workspace::Notes notes = workspace_.once(fmt::format("ids-{}", feature), [&] {
    Vocabulary vocabulary =
        survey != nullptr ? count_values(parts[kTrain], *survey) : Vocabulary::read(file, column);
    if (survey != nullptr) column.vocabulary.values = vocabulary.freeze(threshold, file) - 1;
    const CategoryEncoder encode(column, std::move(vocabulary), missing_);
    const std::size_t id_bytes = id_bytes_for(column.vocabulary.values + 1);
    std::size_t absent = 0;
    std::array<std::size_t, 2> unknown{};
    for (const std::size_t split : {kTrain, kTest}) {
      tables_.write(parts[split], writer(split, categorical_file(feature), id_bytes),
                    [&](std::string_view cell) {
                      const std::int32_t id = encode(cell);
                      if (id == 0) ++(missing_.category(cell) ? absent : unknown[split]);
                      return id;
                    });
    }
    const std::string remark = fmt::format(
        "{} values{}{}{}", column.vocabulary.values, remark_on(absent, "missing"),
        remark_on(unknown[kTrain], survey != nullptr ? "too rare" : "unknown in the training rows"),
        remark_on(unknown[kTest], "unknown in the test rows"));
    return Workspace::Notes{remark};
  });
  column.vocabulary = VocabularyDigest::of_file(file);
  return notes[0];
}

void CsvWriter::join_numbers(std::size_t features) const {
  if (features == 0) return;
  parallel_for(workspace_.job().threads, 2, [&](std::size_t split, std::size_t) {
    workspace_.once(fmt::format("numerical-{}", split), [&] {
      std::vector<std::filesystem::path> paths;
      paths.reserve(features);
      for (std::size_t i = 0; i < features; ++i) paths.push_back(halves(split, i));
      interleave(paths, splits_[split].count(),
                 writer(split, kNumericalFile, features * kHalfBytes));
      return Workspace::Notes();
    });
  });
}

void CsvWriter::write_test_lines() const {
  const SplitRows& test = splits_[kTest];
  OutputFile file(workspace_.staged(kTestLinesFile));
  std::string text;
  tables_.for_each_line(test.file, [&](std::size_t row, std::uint64_t line) {
    if (test.chosen[row]) text += fmt::format("{}\n", line);
    if (text.size() > 65536) file.write(std::exchange(text, {}));
  });
  file.write(text);
  file.sync();
}

}  // namespace roundel::data
