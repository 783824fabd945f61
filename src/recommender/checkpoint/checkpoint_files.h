#pragma once

// The files of one checkpoint, in one process and with no model. docs/checkpoints.md has the
// format.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/preparation.h"
#include "recommender/checkpoint/manifest.h"
#include "recommender/checkpoint/npy.h"

namespace roundel::recommender {

struct ArrayInfo {
  enum class Kind : std::uint8_t { kKernel, kBias, kTable };

  Kind kind;
  /// Of the layer or table.
  std::size_t index;
  /// 0 for the weights, 1 and 2 for Adam's moments.
  std::size_t plane;
  ArrayShape shape;
  /// As in "dense/top_0_kernel.npy".
  std::string file;
};

/// Those that the manifest implies, in the order in which they are written and read.
std::vector<ArrayInfo> arrays_of(const Manifest& manifest);

/// The names that a save wrote in `folder`, the manifest's last. Throws UsageError.
std::vector<std::string> files_of_save(const std::filesystem::path& folder);

/// Whether some save could have written a file of this name.
bool is_checkpoint_file(const std::string& name);

struct StoredArray {
  ArrayInfo info;
  NpyReader reader;
};

/// A checkpoint with every file open, if so many can be, so that a newer save cannot take them
/// away.
struct CheckpointFiles {
  /// `path` is a directory of saves, or one of them. Verifies everything but the arrays' values,
  /// which their readers do. Throws UsageError, which names the file.
  explicit CheckpointFiles(const std::filesystem::path& path);

  std::filesystem::path folder;
  /// Without its list of files.
  Manifest manifest;
  std::vector<StoredArray> arrays;
  /// That of the data which the model was trained on, if known, and a reader for each of its files.
  std::optional<data::Preparation> held_preparation;
  std::vector<CheckedReader> preparation_files;
  /// The same, if it says what the model's inputs are; see Manifest::preparation.
  std::optional<data::Preparation> preparation;

 private:
  void open();
};

}  // namespace roundel::recommender
