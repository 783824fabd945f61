#include "recommender/checkpoint/checkpoint_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "data/refuse.h"
#include "os/file.h"
#include "os/text_input.h"
#include "recommender/checkpoint/checkpoint_store.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxManifestBytes = std::size_t{16} << 20;

Manifest read_manifest(const fs::path& folder) {
  const fs::path file = folder / kManifestName;
  return parse_manifest(read_text_file(file, kMaxManifestBytes), quote_path(file));
}

}  // namespace

std::vector<ArrayInfo> arrays_of(const Manifest& manifest) {
  using Kind = ArrayInfo::Kind;
  std::vector<ArrayInfo> arrays;
  const auto add = [&](Kind kind, std::size_t index, const std::string& name,
                       const ArrayShape& shape) {
    const bool table = kind == Kind::kTable;
    arrays.push_back(
        {kind, index, 0, shape, fmt::format("{}/{}.npy", table ? "sparse" : "dense", name)});
    if (!(table ? manifest.table_moments : manifest.dense_moments)) return;
    arrays.push_back({kind, index, 1, shape, fmt::format("adam/{}_m.npy", name)});
    arrays.push_back({kind, index, 2, shape, fmt::format("adam/{}_v.npy", name)});
  };
  const std::vector<LayerShape> layers = manifest.architecture.layers();
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const LayerShape& layer = layers[i];
    add(Kind::kKernel, i, layer.name + "_kernel", {layer.inputs, layer.outputs});
    if (layer.has_bias()) add(Kind::kBias, i, layer.name + "_bias", {layer.outputs});
  }
  const auto& tables = manifest.architecture.tables;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    add(Kind::kTable, i, fmt::format("feature_{}", i), {tables[i].rows, tables[i].width});
  }
  return arrays;
}

std::vector<std::string> files_of_save(const fs::path& folder) {
  const Manifest manifest = read_manifest(folder);
  std::vector<std::string> names;
  for (const FileRecord& file : manifest.files) {
    if (is_checkpoint_file(file.name)) names.push_back(file.name);
  }
  if (manifest.files.empty()) {
    for (const ArrayInfo& array : arrays_of(manifest)) names.push_back(array.file);
    if (const auto held =
            manifest.holds_preparation ? data::find_preparation(folder) : std::nullopt) {
      for (const fs::path& file : held->files()) names.push_back(file);
    }
  }
  names.emplace_back(kManifestName);
  return names;
}

bool is_checkpoint_file(const std::string& name) {
  constexpr std::array kPatterns{
      "dense/@(bottom|cross|top)_+([0-9])?(_[uv])_@(kernel|bias).npy",
      "adam/@(bottom|cross|top)_+([0-9])?(_[uv])_@(kernel|bias)_[mv].npy",
      "sparse/feature_+([0-9]).npy", "adam/feature_+([0-9])_[mv].npy",
      "vocabularies/cat_+([0-9]).txt"};
  return name == kManifestName || name == data::kPreparationFile ||
         std::ranges::any_of(kPatterns, [&](const char* pattern) {
           return fnmatch(pattern, name.c_str(), FNM_EXTMATCH) == 0;
         });
}

CheckpointFiles::CheckpointFiles(const fs::path& path) {
  open_checkpoint(path, [&](const fs::path& found) {
    folder = found;
    open();
  });
}

void CheckpointFiles::open() {
  manifest = read_manifest(folder);
  std::map<std::string, FileRecord> records;
  for (const FileRecord& file : std::exchange(manifest.files, {})) records[file.name] = file;
  const std::vector<ArrayInfo> implied = arrays_of(manifest);
  const bool holds_open = can_hold_open(implied.size() + manifest.architecture.tables.size());
  const auto open_file = [&](const std::string& name) {
    const auto record = records.find(name);
    if (record == records.end() && !records.empty()) {
      data::refuse("{} has no checksum for {}", quote_path(folder / kManifestName), quote(name));
    }
    CheckedReader file(folder / name,
                       records.empty() ? std::nullopt : std::optional(record->second));
    if (!holds_open) file.close_while_idle();
    return file;
  };

  arrays.clear();
  for (const ArrayInfo& array : implied) {
    arrays.push_back({array, NpyReader(open_file(array.file), array.shape)});
  }

  preparation_files.clear();
  held_preparation = preparation = std::nullopt;
  if (!manifest.holds_preparation) return;
  // Verified before it is parsed, so that damage is not taken for a newer format.
  open_file(std::string(data::kPreparationFile)).read_whole();
  held_preparation = data::find_preparation(folder);
  if (!held_preparation) {
    data::refuse("{} does not say how data is prepared",
                 quote_path(folder / data::kPreparationFile));
  }
  for (const fs::path& file : held_preparation->files()) {
    preparation_files.emplace_back(open_file(file)).read_whole();
  }
  if (!manifest.preparation.empty()) preparation = held_preparation;
}

}  // namespace roundel::recommender
