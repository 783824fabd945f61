#pragma once

// Tidies folders of saves in which users may have files of their own. No link is followed, nothing
// is overwritten, and whatever cannot be moved or removed stays where it is.

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace roundel::recommender {

/// Picks files by their path within the folder.
using FileFilter = std::function<bool(const std::string& name)>;

/// A folder itself, and not a link to one.
bool is_folder(const std::filesystem::path& path);

/// None, if it cannot be listed.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);

/// `path`, or else the first of "path-2", "path-3" and so on that is not taken.
std::filesystem::path unused_path(const std::filesystem::path& path);

/// Removes these files, then the folders of a save that are empty, and `folder` if it is.
void remove_files(const std::filesystem::path& folder, const FileFilter& is_ours);

/// Moves all but these files to the same places in `to`.
void move_other_files(const std::filesystem::path& from, const std::filesystem::path& to,
                      const FileFilter& is_ours);

/// Removes from `copy` the files that `original` has byte for byte, and moves there those that it
/// lacks. `copy` is gone unless some differ.
void merge_copy(const std::filesystem::path& copy, const std::filesystem::path& original);

/// False if either cannot be read.
bool have_same_bytes(const std::filesystem::path& one, const std::filesystem::path& other);

}  // namespace roundel::recommender
