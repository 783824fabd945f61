#include "recommender/checkpoint.h"

#include <array>
#include <optional>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "embedding/transfer.h"
#include "recommender/checkpoint_store.h"
#include "recommender/npy.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;

constexpr std::array kFolders{"dense", "sparse", "adam"};

struct Array {
  enum class Kind : std::uint8_t { kKernel, kBias, kTable };

  Kind kind;
  /// Of the layer or table.
  std::size_t index;
  std::size_t plane;
  ArrayShape shape;
  fs::path file;
};

std::vector<Array> arrays_of(const Manifest& manifest) {
  std::vector<Array> arrays;
  const auto add = [&](Array::Kind kind, std::size_t index, const std::string& name,
                       const ArrayShape& shape) {
    const bool table = kind == Array::Kind::kTable;
    arrays.push_back(
        {kind, index, 0, shape, fmt::format("{}/{}.npy", table ? "sparse" : "dense", name)});
    if (!(table ? manifest.table_moments : manifest.dense_moments)) return;
    arrays.push_back({kind, index, 1, shape, fmt::format("adam/{}_m.npy", name)});
    arrays.push_back({kind, index, 2, shape, fmt::format("adam/{}_v.npy", name)});
  };
  const std::vector<LayerShape> layers = manifest.architecture.layers();
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const LayerShape& layer = layers[i];
    add(Array::Kind::kKernel, i, layer.name + "_kernel", {layer.inputs, layer.outputs});
    if (layer.has_bias()) add(Array::Kind::kBias, i, layer.name + "_bias", {layer.outputs});
  }
  const auto& tables = manifest.architecture.tables;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    add(Array::Kind::kTable, i, fmt::format("feature_{}", i), {tables[i].rows, tables[i].width});
  }
  return arrays;
}

void visit_dense_rows(const Model& model, const Array& array, const embedding::RowVisitor& visit) {
  Matrix matrix = model.parameters().kernel(array.index, array.plane);
  if (array.kind == Array::Kind::kBias) matrix = Parameters::bias_of(matrix);
  for (std::size_t row = 0; row < matrix.rows; ++row) visit({matrix.row(row), matrix.columns});
}

}  // namespace

void write_checkpoint(const fs::path& folder, const Manifest& manifest, const Model& model) {
  const bool writes = model.tables().group().rank() == 0;
  if (writes) {
    for (const char* name : kFolders) data::make_directories(folder / name);
  }
  for (const Array& array : arrays_of(manifest)) {
    std::optional<NpyWriter> file;
    if (writes) file.emplace(folder / array.file, array.shape);
    const auto write = [&](std::span<float> rows) {
      if (file) file->write(rows);
    };
    if (array.kind == Array::Kind::kTable) {
      gather_table(model.tables(), array.index, array.plane, write);
    } else {
      visit_dense_rows(model, array, write);
    }
    if (file) file->sync();
  }
  if (!writes) return;
  for (const char* name : kFolders) data::sync_directory(folder / name);
  data::write_file_atomically(folder / kManifestName, format_manifest(manifest));
}

double checkpoint_bytes(const Manifest& manifest) {
  double bytes = 0;
  for (const Array& array : arrays_of(manifest)) {
    const double columns = array.shape.size() == 2 ? static_cast<double>(array.shape[1]) : 1;
    bytes += static_cast<double>(array.shape[0]) * columns * sizeof(float);
  }
  return bytes;
}

std::vector<NpyReader> open_arrays(const fs::path& folder, const Manifest& manifest) {
  std::vector<NpyReader> files;
  for (const Array& array : arrays_of(manifest)) {
    files.emplace_back(folder / array.file, array.shape);
  }
  return files;
}

void read_checkpoint(std::vector<NpyReader> files, const Manifest& manifest, const Model& model) {
  const Group& group = model.tables().group();
  const std::vector<Array> arrays = arrays_of(manifest);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const Array& array = arrays[i];
    const bool table = array.kind == Array::Kind::kTable;
    if (array.plane >= (table ? model.options().table_planes() : model.options().dense_planes())) {
      continue;
    }
    const auto read = [&](std::span<float> rows) {
      if (!files.empty()) files[i].read(rows);
    };
    if (table) {
      scatter_table(model.tables(), array.index, array.plane, read);
    } else {
      visit_dense_rows(model, array, read);
    }
  }
  group.broadcast({view(model.parameters().values())}, {.name = "restore"});
}

}  // namespace roundel::recommender
