#pragma once

// A directory of checkpoints:
//
//   save-7/                     one whole checkpoint
//   current -> save-7           replaced by one rename, once a newer one is whole and on disk
//   dense   -> current/dense
//   sparse  -> current/sparse
//   earlier -> save-7           only while the last run to start here has not saved, nor resumed
//
// A link, unlike a directory, can be replaced atomically on every POSIX file system. In a copy of
// the directory, the links may be missing, or have become copies of their targets, empty folders,
// or files that hold the target's name.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "core/file_descriptor.h"

namespace roundel::recommender {

/// Calls `open` with the checkpoint in `path`, which is such a directory or a checkpoint itself,
/// and again if a running job replaces that one meanwhile. Throws UsageError.
void open_checkpoint(const std::filesystem::path& path,
                     const std::function<void(const std::filesystem::path&)>& open);

/// Whether a recommender saved there, even if a part has been lost since.
bool is_checkpoint(const std::filesystem::path& path);

/// Whether nothing has ever been saved there. It need not exist.
bool holds_no_save(const std::filesystem::path& directory);

/// Whether the last run to start there has saved, or has resumed from the save that it found.
bool holds_save_of_last_run(const std::filesystem::path& directory);

/// However they are spelled. They need not exist.
bool same_directory(const std::filesystem::path& one, const std::filesystem::path& other);

/// Removes nothing but the files of its own saves, and exact duplicates that a copy made.
class CheckpointStore {
 public:
  using Note = std::function<void(const std::string&)>;

  /// Creates and locks the directory, gives a copy its links back, and clears what a killed save
  /// left. Throws UsageError if saving there could not work, or would replace something that is not
  /// ours. `note` is told where a user's files are if they cannot keep their paths.
  CheckpointStore(std::filesystem::path directory, Note note);

  /// Spares the present save from removal, unless it is `restored`. Returns its folder if so.
  std::optional<std::filesystem::path> spare_unless(const std::filesystem::path& restored);

  /// Has `write` fill a new folder, makes that the current one, and removes the last. Whatever else
  /// the last one's folder held moves to the new one.
  void replace(const std::function<void(const std::filesystem::path&)>& write);

 private:
  [[nodiscard]] std::filesystem::path folder(std::size_t number) const;
  [[nodiscard]] std::size_t unused_number(std::size_t lowest) const;
  void link(const std::filesystem::path& target, const char* name) const;
  void link_to_save(std::size_t number) const;
  void restore_links();
  void clear_unfinished() const;
  void retire(const std::filesystem::path& old, const std::filesystem::path& successor) const;

  std::filesystem::path directory_;
  Note note_;
  std::optional<FileDescriptor> lock_;
  /// Of the current save, from 1.
  std::size_t number_ = 0;
  std::size_t spared_ = 0;
};

}  // namespace roundel::recommender
