#include "recommender/checkpoint/checkpoint_preparation.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <span>
#include <system_error>
#include <utility>

#include "data/refuse.h"
#include "data/split_binary.h"
#include "os/words.h"
#include "recommender/checkpoint/model_preparation.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;
using data::ColumnKind;
using data::Preparation;
using Names = std::vector<std::string>;

Names categorical_names(const data::FeatureSpec& spec) {
  Names names;
  for (const data::CategoricalFeature& feature : spec.categorical) names.push_back(feature.name);
  return names;
}

Names column_names(const Preparation& preparation, ColumnKind kind) {
  Names names;
  for (const std::size_t index : preparation.columns_of(kind)) {
    names.push_back(preparation.columns[index].name);
  }
  return names;
}

/// The first of `actual` that `expected` has in another place. A new name says nothing.
std::optional<std::size_t> first_moved(const Names& expected, const Names& actual) {
  std::map<std::string_view, std::size_t> places;
  for (std::size_t i = 0; i < expected.size(); ++i) places.emplace(expected[i], i);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const auto place = places.find(actual[i]);
    if (place != places.end() && place->second != i) return i;
  }
  return std::nullopt;
}

/// Whether the spec gives the model all the prepared columns, in their order.
bool follows(const data::FeatureSpec& spec, const Preparation& preparation) {
  std::vector<std::int64_t> cardinalities;
  for (const std::size_t index : preparation.columns_of(ColumnKind::kCategorical)) {
    cardinalities.push_back(preparation.columns[index].vocabulary.values + 1);
  }
  const Names numerical = column_names(preparation, ColumnKind::kNumerical);
  // A written spec names its features after the columns, or numbers them.
  const data::FeatureSpec numbered = data::default_spec(cardinalities, numerical.size());
  const auto in_order = [](const Names& actual, const Names& columns, const Names& numbers) {
    return actual == columns || (actual.size() == columns.size() && !first_moved(columns, actual) &&
                                 !first_moved(numbers, actual));
  };
  return std::ranges::equal(spec.categorical, cardinalities, {},
                            &data::CategoricalFeature::cardinality) &&
         in_order(spec.numerical, numerical, numbered.numerical) &&
         in_order(categorical_names(spec), column_names(preparation, ColumnKind::kCategorical),
                  categorical_names(numbered));
}

/// With `exactly`, a feature that has another name is another feature.
void require_order(const Names& saved, const Names& given, bool exactly, std::string_view kind,
                   const RunData& run) {
  if (saved.size() != given.size()) return;  // The architecture tells, or the names are unknown.
  const auto differing =
      static_cast<std::size_t>(std::ranges::mismatch(given, saved).in1 - given.begin());
  const std::size_t place = exactly ? differing : first_moved(saved, given).value_or(given.size());
  if (place == given.size()) return;
  data::refuse(
      "the data has its columns in another order than the model {}: its {} feature {} is {}, and "
      "the model's is {}. List them in the model's order in the feature spec's channel_spec, or "
      "prepare a table with `roundel data csv --like MODEL`",
      quote(run.model), kind, place + 1, data::excerpt(given[place]), data::excerpt(saved[place]));
}

void require_meaning(const Preparation& saved, const Preparation& given, const RunData& run) {
  const auto difference = saved.difference(given);
  if (!difference) return;
  data::refuse(
      "the data in {} was not prepared as that of the model {} was: {}. Prepare it with the "
      "model's "
      "ids and statistics: roundel data {} --like {} ...",
      quote_path(given.directory), quote(run.model), *difference, saved.command(),
      shell_line(std::span(&run.model, 1)));
}

std::vector<CheckedReader> open_files(const Preparation& preparation) {
  std::vector<CheckedReader> files;
  const std::vector<fs::path> names = preparation.files();
  for (const fs::path& name : names) {
    files.emplace_back(preparation.directory / name, std::nullopt).read_whole();
    if (!can_hold_open(names.size())) files.back().close_while_idle();
  }
  std::size_t next = 1;
  for (const std::size_t index : preparation.columns_of(ColumnKind::kCategorical)) {
    const CheckedReader& file = files[next++];
    if (file.crc32c() == preparation.columns[index].vocabulary.crc32c) continue;
    data::refuse("{} is damaged: its checksum is not the one in {}; prepare the data again",
                 quote_path(file.path()), data::kPreparationFile);
  }
  return files;
}

}  // namespace

KeptPreparation::KeptPreparation(const Preparation& preparation)
    : KeptPreparation(preparation, open_files(preparation)) {}

KeptPreparation::KeptPreparation(const Preparation& preparation, std::vector<CheckedReader> files) {
  const std::vector<fs::path> names = preparation.files();
  for (std::size_t i = 0; i < names.size(); ++i) {
    FileRecord record{.name = names[i], .bytes = files[i].size(), .crc32c = files[i].crc32c()};
    files_.push_back({.source = std::move(files[i]), .record = std::move(record)});
  }
}

double KeptPreparation::unsaved_bytes() const {
  double bytes = 0;
  for (const File& file : files_)
    bytes += file.written ? 0 : static_cast<double>(file.record.bytes);
  return bytes;
}

std::vector<FileRecord> KeptPreparation::write(const fs::path& folder, const fs::path& last_save) {
  std::vector<FileRecord> records;
  for (File& file : files_) {
    const std::string& name = file.record.name;
    const fs::path last = last_save / name;
    const fs::path path = folder / name;
    make_directories(path.parent_path());
    std::error_code error;
    const bool untouched = file.written == fs::last_write_time(last, error) &&
                           fs::file_size(last, error) == file.record.bytes;
    if (!untouched || link(last.c_str(), path.c_str()) != 0) {
      CheckedWriter copy(folder, name);
      file.source.read_whole(&copy);
      file.record = copy.finish();
      file.written = fs::last_write_time(path, error);
    }
    records.push_back(file.record);
  }
  return records;
}

KeptPreparation settle_inputs(const RunData& run, CheckpointFiles* restored, Manifest& manifest,
                              const std::function<void(const std::string&)>& note) {
  const Preparation* held =
      restored != nullptr && restored->held_preparation ? &*restored->held_preparation : nullptr;
  std::optional<Preparation> given;
  if (run.directory && (restored != nullptr || run.is_saved))
    given = data::find_preparation(*run.directory);
  const bool is_followed = given && follows(run.spec, *given);

  if (held != nullptr && given) require_meaning(*held, *given, run);
  if (run.directory) {
    const bool exactly = held != nullptr && given && (!is_followed || manifest.preparation.empty());
    require_order(manifest.numerical_names, run.spec.numerical, exactly, "numerical", run);
    require_order(manifest.categorical_names, categorical_names(run.spec), exactly, "categorical",
                  run);
  }
  if (held != nullptr) {
    if (!given) {
      note(
          "the data has no record of its preparation, so its ids and scales are taken for the "
          "model's");
    }
    return run.is_saved ? KeptPreparation(*held, std::move(restored->preparation_files))
                        : KeptPreparation();
  }

  if (run.directory) {
    manifest.numerical_names = run.spec.numerical;
    manifest.categorical_names = categorical_names(run.spec);
  }
  if (!given) return {};
  if (restored != nullptr) note(kUncheckedIds);
  if (!run.is_saved) return {};
  manifest.holds_preparation = true;
  if (is_followed) {
    manifest.preparation = given->fingerprint();
  } else {
    note(
        "the feature spec leaves out, moves or resizes prepared columns, so the model will score "
        "prepared data only, and no raw rows");
  }
  return KeptPreparation(*given);
}

}  // namespace roundel::recommender
