#include "recommender/checkpoint/checkpoint.h"

#include <exception>
#include <string>
#include <vector>

#include "embedding/transfer.h"
#include "recommender/checkpoint/checkpoint_folders.h"
#include "recommender/run/job.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;
using Kind = ArrayInfo::Kind;

void visit_dense_rows(Model& model, const ArrayInfo& array, const embedding::RowVisitor& visit) {
  Matrix matrix = model.parameters().kernel(array.index, array.plane);
  if (array.kind == Kind::kBias) matrix = Parameters::bias_of(matrix);
  for (std::size_t row = 0; row < matrix.rows; ++row) visit({matrix.row(row), matrix.columns});
}

}  // namespace

Checkpoint::Checkpoint(const Group& group, const fs::path& path) {
  agree(group, [&] {
    if (group.rank() == 0) files_.emplace(path);
  });
  manifest_ = parse_manifest(broadcast_text(group, files_ ? format_manifest(files_->manifest) : ""),
                             kManifestName);
}

void Checkpoint::load(Model& model) {
  const Group& group = model.group();
  const std::vector<ArrayInfo> arrays = arrays_of(manifest_);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const ArrayInfo& array = arrays[i];
    NpyReader* file = files_ ? &files_->arrays[i].reader : nullptr;
    // The other ranks expect the whole table, so a fault waits for its end.
    std::exception_ptr fault;
    const auto read = [&](std::span<float> rows) {
      try {
        if (file != nullptr && !fault) file->read(rows);
      } catch (const Error&) {
        fault = std::current_exception();
      }
    };
    if (array.kind == Kind::kTable) {
      if (array.plane < model.options().table_planes()) {
        model.scatter_table(array.index, array.plane, read);
      }
    } else if (array.plane < model.options().dense_planes()) {
      visit_dense_rows(model, array, read);
    }
    agree(group, [&] {
      if (fault) std::rethrow_exception(fault);
      if (file != nullptr) file->verify_rest();
    });
  }
  group.broadcast({view(model.parameters().values())}, {.name = "restore"});
  if (!files_) return;
  // An open file keeps its room on the disk after a save has removed it.
  files_->arrays.clear();
  files_->preparation_files.clear();
}

void share_inputs(const Group& group, Manifest& manifest) {
  if (group.size() == 1) return;
  const Manifest first =
      parse_manifest(broadcast_text(group, format_manifest(manifest)), kManifestName);
  manifest.numerical_names = first.numerical_names;
  manifest.categorical_names = first.categorical_names;
  manifest.holds_preparation = first.holds_preparation;
  manifest.preparation = first.preparation;
}

void write_checkpoint(const fs::path& folder, Manifest manifest, Model& model,
                      KeptPreparation& preparation) {
  const bool writes = model.group().rank() == 0;
  if (writes) {
    for (const char* name : {"dense", "sparse", "adam"}) make_directories(folder / name);
    manifest.files = preparation.write(folder, folder.parent_path() / "current");
  }
  for (const ArrayInfo& array : arrays_of(manifest)) {
    std::optional<NpyWriter> file;
    if (writes) file.emplace(folder, array.file, array.shape);
    const auto write = [&](std::span<float> rows) {
      if (file) file->write(rows);
    };
    if (array.kind == Kind::kTable) {
      model.gather_table(array.index, array.plane, write);
    } else {
      visit_dense_rows(model, array, write);
    }
    if (file) manifest.files.push_back(file->finish());
  }
  if (!writes) return;
  OutputFile file(folder / kManifestName);
  file.write(format_manifest(manifest));
  file.sync();
  for (const fs::path& entry : entries_of(folder)) {
    if (is_folder(entry)) sync_directory(entry);
  }
  sync_directory(folder);
}

double checkpoint_bytes(const Manifest& manifest) {
  double bytes = 0;
  for (const ArrayInfo& array : arrays_of(manifest)) {
    const double columns = array.shape.size() == 2 ? static_cast<double>(array.shape[1]) : 1;
    bytes += static_cast<double>(array.shape[0]) * columns * sizeof(float);
  }
  return bytes;
}

}  // namespace roundel::recommender
