#include "recommender/checkpoint/checkpoint_store.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "os/file.h"
#include "recommender/checkpoint/checkpoint_files.h"
#include "recommender/checkpoint/checkpoint_folders.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "save-";
constexpr const char* kPartial = "save.partial";
constexpr const char* kOutdated = "save.outdated";
constexpr const char* kNewLink = "current.partial";
constexpr const char* kEarlier = "earlier";

/// Empty unless `path` is a link, or a file that is short enough to be what an archive made of one.
std::string target_of(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(fs::symlink_status(path, error))) return fs::read_symlink(path, error);
  const InputFile file(path);
  std::string target(file.size() <= 32 ? file.size() : 0, '\0');
  file.read_at(0, std::as_writable_bytes(std::span(target)));
  return target;
}

/// 0 unless `name` is that of a save.
std::size_t number_of(std::string_view name) {
  std::size_t number = 0;
  if (name.starts_with(kPrefix)) {
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), number);
  }
  return name == fmt::format("{}{}", kPrefix, number) ? number : 0;
}

/// Whether `unused_path` could have made `path` of `name`.
bool is_named_after(const fs::path& path, std::string_view name) {
  const std::string pattern = fmt::format("{}?(-+([0-9]))", name);
  return fnmatch(pattern.c_str(), path.filename().c_str(), FNM_EXTMATCH) == 0;
}

/// Of the whole saves in `directory`, or 0.
std::size_t highest_number(const fs::path& directory) {
  std::size_t highest = 0;
  for (const fs::path& entry : entries_of(directory)) {
    if (!is_present(entry / kManifestName)) continue;
    highest = std::max(highest, number_of(entry.filename().native()));
  }
  return highest;
}

/// The folder that `current` names. A kill may have come between the first save and that link.
fs::path current_folder(const fs::path& directory) {
  const fs::path link = directory / "current";
  if (const std::string target = target_of(link); !target.empty()) return directory / target;
  const std::size_t number = entries_of(link).empty() ? highest_number(directory) : 0;
  return number == 0 ? link : directory / fmt::format("{}{}", kPrefix, number);
}

[[noreturn]] void refuse_to_restore(const fs::path& path) {
  std::string cause = fmt::format("it has no {0} and no current/{0}", kManifestName);
  if (!is_present(path)) cause = "it does not exist";
  if (is_present(path / "dense/config.json")) cause = "TensorFlow's checkpoints cannot be read";
  throw UsageError(fmt::format("cannot restore from {}: {}", quote_path(path), cause));
}

}  // namespace

// No file is opened through the link, so a save during the restore cannot mix two checkpoints.
void open_checkpoint(const fs::path& path, const std::function<void(const fs::path&)>& open) {
  const fs::path named = path.has_filename() ? path : path.parent_path();
  const bool is_link =
      named.filename() == "current" && (!target_of(named).empty() || entries_of(named).empty());
  const fs::path directory = is_link ? named.parent_path() : path;
  while (true) {
    const fs::path folder = current_folder(directory);
    try {
      if (is_present(folder / kManifestName)) return open(folder);
      if (is_present(directory / kManifestName)) return open(directory);
      refuse_to_restore(path);
    } catch (const UsageError&) {
      if (current_folder(directory) == folder) throw;
    }
  }
}

bool is_checkpoint(const fs::path& path) {
  std::error_code error;
  return is_present(path / kManifestName) || is_present(path / "current" / kManifestName) ||
         is_present(path / "dense/top_0_kernel.npy") || fs::is_symlink(path / "sparse", error) ||
         std::ranges::any_of(entries_of(path), [](const fs::path& entry) {
           return entry.filename().native().starts_with(kPrefix) && is_present(entry / "sparse");
         });
}

bool holds_no_save(const fs::path& directory) {
  return !is_present(directory / "current") && !is_present(directory / kManifestName) &&
         highest_number(directory) == 0;
}

bool holds_save_of_last_run(const fs::path& directory) {
  const std::size_t number = number_of(current_folder(directory).filename().native());
  return number > 0 && number != number_of(target_of(directory / kEarlier));
}

bool same_directory(const fs::path& one, const fs::path& other) {
  const auto resolved = [](const fs::path& path) {
    std::error_code error;
    const fs::path whole = fs::weakly_canonical(fs::absolute(path, error), error);
    return (error ? path : whole) / "";
  };
  return resolved(one) == resolved(other);
}

CheckpointStore::CheckpointStore(fs::path directory, Note note)
    : directory_(std::move(directory)), note_(std::move(note)) {
  const auto refuse = [&](const std::string& cause) {
    throw UsageError(
        fmt::format("cannot save checkpoints in {}: {}", quote_path(directory_), cause));
  };
  std::error_code error;
  fs::create_directories(directory_, error);
  if (error) refuse(error.message());
  lock_ = lock_directory(directory_);
  if (!lock_) refuse("another run is saving there");

  restore_links();
  number_ = number_of(current_folder(directory_).filename().native());
  for (const std::string name : {"current", "dense", "sparse", kEarlier}) {
    const std::string target = target_of(directory_ / name);
    const fs::path expected =
        name == "current" ? folder(number_).filename() : "current" / fs::path(name);
    const bool ours = name == kEarlier ? number_of(target) > 0 : target == expected;
    if (is_present(directory_ / name) && !ours) {
      refuse(fmt::format("its '{}' is not a link that this trainer made; choose a new directory",
                         name));
    }
  }

  clear_unfinished();
  const fs::path probe = unused_path(directory_ / kNewLink);
  fs::create_symlink("current", probe, error);
  if (error) refuse(fmt::format("cannot make a symbolic link: {}", error.message()));
  unlink(probe.c_str());
}

// At every moment `current`, or else the highest number, is the whole save.
void CheckpointStore::restore_links() {
  const fs::path current = directory_ / "current";
  const fs::path save = current_folder(directory_);
  if (!is_folder(current) || !is_present(save / kManifestName)) return;

  const auto merge = [&](const fs::path& copy, const fs::path& original) {
    if (!is_folder(copy)) return;
    merge_copy(copy, original);
    if (!is_present(copy)) return;
    const fs::path kept = unused_path(copy.native() + ".kept");
    rename_durably(copy, kept);
    note_(fmt::format("the files of {} that differ from the checkpoint's are now in {}",
                      quote_path(copy), quote_path(kept)));
  };
  merge(directory_ / "dense", save / "dense");
  merge(directory_ / "sparse", save / "sparse");
  merge(directory_ / kEarlier, save);
  if (save != current) {
    rmdir(current.c_str());
    return;
  }
  std::size_t number = highest_number(directory_);
  if (have_same_bytes(folder(number) / kManifestName, current / kManifestName)) {
    merge(folder(number), current);
  }
  number = unused_number(std::max<std::size_t>(number, 1));
  rename_durably(current, folder(number));
  link_to_save(number);
}

void CheckpointStore::clear_unfinished() const {
  for (const fs::path& entry : entries_of(directory_)) {
    if (is_named_after(entry, kPartial) || is_named_after(entry, kOutdated)) {
      remove_files(entry, is_checkpoint_file);
    } else if (std::error_code error; is_named_after(entry, kNewLink)) {
      const fs::path target = fs::read_symlink(entry, error);
      const bool ours = number_of(target.native()) > 0 || target.native().starts_with("current");
      if (ours) unlink(entry.c_str());
    }
  }
}

std::optional<fs::path> CheckpointStore::spare_unless(const fs::path& restored) {
  std::error_code error;
  if (number_ == 0 || fs::equivalent(folder(number_), restored, error)) {
    unlink((directory_ / kEarlier).c_str());
    return std::nullopt;
  }
  spared_ = number_;
  link(folder(number_).filename(), kEarlier);
  return folder(number_);
}

fs::path CheckpointStore::folder(std::size_t number) const {
  return directory_ / fmt::format("{}{}", kPrefix, number);
}

std::size_t CheckpointStore::unused_number(std::size_t lowest) const {
  while (is_present(folder(lowest))) ++lowest;
  return lowest;
}

void CheckpointStore::link(const fs::path& target, const char* name) const {
  if (std::error_code error; fs::read_symlink(directory_ / name, error) == target) return;
  const fs::path partial = unused_path(directory_ / kNewLink);
  check_system_call(symlink(target.c_str(), partial.c_str()), "make " + quote_path(partial));
  rename_durably(partial, directory_ / name);
}

void CheckpointStore::link_to_save(std::size_t number) const {
  link("current/dense", "dense");
  link("current/sparse", "sparse");
  link(folder(number).filename(), "current");
}

// Only unnumbered folders are ever emptied, so a kill leaves no numbered one incomplete, and a
// folder that `current` does not name is never lost.
void CheckpointStore::replace(const std::function<void(const fs::path&)>& write) {
  const fs::path partial = unused_path(directory_ / kPartial);
  try {
    make_directories(partial);
    write(partial);
  } catch (...) {
    remove_files(partial, is_checkpoint_file);
    throw;
  }
  const std::size_t next = unused_number(number_ + 1);
  rename_durably(partial, folder(next));
  link_to_save(next);
  if (number_of(target_of(directory_ / kEarlier)) > 0) unlink((directory_ / kEarlier).c_str());
  if (number_ != spared_) retire(folder(number_), folder(next));
  number_ = next;
}

void CheckpointStore::retire(const fs::path& old, const fs::path& successor) const {
  if (!is_folder(old)) return;
  std::set<std::string> names;
  try {
    for (const std::string& name : files_of_save(old)) names.insert(name);
  } catch (const Error& error) {
    note_(fmt::format("{} is kept until you remove it: {}", quote_path(old), error.what()));
    return;
  }
  const FileFilter is_ours = [&](const std::string& name) { return names.contains(name); };
  move_other_files(old, successor, is_ours);

  const fs::path outdated = unused_path(directory_ / kOutdated);
  std::error_code error;
  fs::rename(old, outdated, error);
  remove_files(outdated, is_ours);
  if (!is_present(outdated)) return;
  fs::rename(outdated, old, error);
  note_(fmt::format(
      "{} has files that could not move to the new save, and is kept until you remove it",
      quote_path(old)));
}

}  // namespace roundel::recommender
