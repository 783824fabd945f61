#include "recommender/checkpoint/checkpoint_folders.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <system_error>

#include <fmt/core.h>

#include "recommender/checkpoint/checked_file.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;

bool is_folder_of_save(const fs::path& path) {
  constexpr std::array kNames{"dense", "sparse", "adam", "vocabularies"};
  return std::ranges::count(kNames, path.filename().native()) > 0 && is_folder(path);
}

/// The entries of `folder`, with those of a save's own folders in their place.
std::vector<fs::path> contents_of(const fs::path& folder) {
  std::vector<fs::path> names;
  for (const fs::path& entry : entries_of(folder)) {
    if (!is_folder_of_save(entry)) {
      names.push_back(entry.filename());
      continue;
    }
    for (const fs::path& inner : entries_of(entry)) {
      names.push_back(entry.filename() / inner.filename());
    }
  }
  return names;
}

void move_unless_taken(const fs::path& from, const fs::path& to) {
  if (is_present(to)) return;
  std::error_code error;
  fs::create_directory(to.parent_path(), error);
  fs::rename(from, to, error);
}

}  // namespace

bool is_folder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(fs::symlink_status(path, error));
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

fs::path unused_path(const fs::path& path) {
  fs::path candidate = path;
  for (int number = 2; is_present(candidate); ++number) {
    candidate = fmt::format("{}-{}", path.native(), number);
  }
  return candidate;
}

void remove_files(const fs::path& folder, const FileFilter& is_ours) {
  if (!is_folder(folder)) return;
  for (const fs::path& name : contents_of(folder)) {
    if (is_ours(name)) unlink((folder / name).c_str());
  }
  for (const fs::path& entry : entries_of(folder)) {
    if (is_folder_of_save(entry)) rmdir(entry.c_str());
  }
  rmdir(folder.c_str());
}

void move_other_files(const fs::path& from, const fs::path& to, const FileFilter& is_ours) {
  for (const fs::path& name : contents_of(from)) {
    if (!is_ours(name)) move_unless_taken(from / name, to / name);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): the limit on the length of a path bounds the depth.
void merge_copy(const fs::path& copy, const fs::path& original) {
  for (const fs::path& entry : entries_of(copy)) {
    const fs::path twin = original / entry.filename();
    if (is_folder(entry) && is_folder(twin)) {
      merge_copy(entry, twin);
    } else if (std::error_code error;
               !fs::is_symlink(twin, error) && have_same_bytes(entry, twin)) {
      unlink(entry.c_str());
    } else {
      move_unless_taken(entry, twin);
    }
  }
  rmdir(copy.c_str());
}

bool have_same_bytes(const fs::path& one, const fs::path& other) {
  try {
    CheckedReader first(one, std::nullopt);
    CheckedReader second(other, std::nullopt);
    bool same = first.size() == second.size();
    std::vector<std::byte> ours;
    std::vector<std::byte> theirs;
    while (same && first.next_piece() > 0) {
      ours.resize(first.next_piece());
      theirs.resize(ours.size());
      first.read(ours);
      second.read(theirs);
      same = ours == theirs;
    }
    return same;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace roundel::recommender
