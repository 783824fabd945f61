#pragma once

// A directory of checkpoints:
//
//   save-7/                     one whole checkpoint
//   current -> save-7           replaced by one rename, once a newer one is whole and on disk
//   dense   -> current/dense
//   sparse  -> current/sparse
//   earlier -> save-7           only while the last run to start here has not saved, nor resumed
//
// A link, unlike a directory, can be replaced atomically on every POSIX file system.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>

#include "core/file_descriptor.h"

namespace roundel::recommender {

inline constexpr const char* kManifestName = "checkpoint.json";

/// Calls `open` with the checkpoint in `path`, which is such a directory or a checkpoint itself,
/// and again if a running job replaces that one meanwhile. Throws UsageError.
void open_checkpoint(const std::filesystem::path& path,
                     const std::function<void(const std::filesystem::path&)>& open);

/// Whether nothing has ever been saved there. It need not exist.
bool holds_no_save(const std::filesystem::path& directory);

/// Whether the last run to start there has saved, or has resumed from the save that it found.
bool holds_save_of_last_run(const std::filesystem::path& directory);

/// However they are spelled. They need not exist.
bool same_directory(const std::filesystem::path& one, const std::filesystem::path& other);

class CheckpointStore {
 public:
  /// Creates and locks the directory, and clears what a killed save left. Throws UsageError if
  /// saving there could not work, or would replace something that is not ours.
  explicit CheckpointStore(std::filesystem::path directory);

  /// Spares the present save from removal, unless it is `restored`. Returns its folder if so.
  std::optional<std::filesystem::path> spare_unless(const std::filesystem::path& restored);

  /// Has `write` fill a new folder, makes that the current one, and removes the last.
  void replace(const std::function<void(const std::filesystem::path&)>& write);

 private:
  [[nodiscard]] std::filesystem::path folder(std::size_t number) const;
  void link(const std::filesystem::path& target, const char* name) const;

  std::filesystem::path directory_;
  std::optional<FileDescriptor> lock_;
  /// Of the current save, from 1.
  std::size_t number_ = 0;
  std::size_t spared_ = 0;
};

}  // namespace roundel::recommender
