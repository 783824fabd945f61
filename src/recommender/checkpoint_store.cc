#include "recommender/checkpoint_store.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "data/file.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;
using data::is_present;
using data::quote_path;

constexpr std::string_view kPrefix = "save-";
constexpr const char* kPartial = "save.partial";
constexpr const char* kOutdated = "save.outdated";
constexpr const char* kEarlier = "earlier";

/// Empty unless `path` is a link.
std::string target_of(const fs::path& path) {
  std::error_code error;
  return fs::read_symlink(path, error);
}

void discard(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
}

/// 0 unless `name` is that of a save.
std::size_t number_of(std::string_view name) {
  std::size_t number = 0;
  if (name.starts_with(kPrefix)) {
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), number);
  }
  return number;
}

/// Of the whole saves in `directory`, or 0.
std::size_t highest_number(const fs::path& directory) {
  std::size_t highest = 0;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, error)) {
    if (!is_present(entry.path() / kManifestName)) continue;
    highest = std::max(highest, number_of(entry.path().filename().native()));
  }
  return highest;
}

/// The folder that `current` names. A kill may have come between the first save and that link.
fs::path current_folder(const fs::path& directory) {
  const fs::path link = directory / "current";
  if (const std::string target = target_of(link); !target.empty()) return directory / target;
  const std::size_t number = is_present(link) ? 0 : highest_number(directory);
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
  const fs::path directory =
      named.filename() == "current" && !target_of(named).empty() ? named.parent_path() : path;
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

CheckpointStore::CheckpointStore(fs::path directory) : directory_(std::move(directory)) {
  const auto refuse = [&](const std::string& cause) {
    throw UsageError(
        fmt::format("cannot save checkpoints in {}: {}", quote_path(directory_), cause));
  };
  std::error_code error;
  fs::create_directories(directory_, error);
  if (error) refuse(error.message());
  lock_ = data::lock_directory(directory_);
  if (!lock_) refuse("another run is saving there");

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

  discard(directory_ / kPartial);
  discard(directory_ / kOutdated);
  const fs::path probe = directory_ / "current.partial";
  discard(probe);
  fs::create_symlink(".", probe, error);
  if (error) refuse(fmt::format("cannot make a symbolic link: {}", error.message()));
  discard(probe);
}

std::optional<fs::path> CheckpointStore::spare_unless(const fs::path& restored) {
  std::error_code error;
  if (number_ == 0 || fs::equivalent(folder(number_), restored, error)) {
    discard(directory_ / kEarlier);
    return std::nullopt;
  }
  spared_ = number_;
  link(folder(number_).filename(), kEarlier);
  return folder(number_);
}

fs::path CheckpointStore::folder(std::size_t number) const {
  return directory_ / fmt::format("{}{}", kPrefix, number);
}

void CheckpointStore::link(const fs::path& target, const char* name) const {
  if (target_of(directory_ / name) == target) return;
  const fs::path partial = directory_ / "current.partial";
  check_system_call(symlink(target.c_str(), partial.c_str()), "make " + quote_path(partial));
  data::rename_durably(partial, directory_ / name);
}

// Only two unnumbered folders are ever emptied, so a kill leaves no numbered one incomplete, and a
// folder that `current` does not name is never lost.
void CheckpointStore::replace(const std::function<void(const fs::path&)>& write) {
  const fs::path partial = directory_ / kPartial;
  const fs::path outdated = directory_ / kOutdated;
  try {
    data::make_directories(partial);
    write(partial);
  } catch (...) {
    discard(partial);
    throw;
  }
  std::size_t next = number_ + 1;
  while (is_present(folder(next))) ++next;
  data::rename_durably(partial, folder(next));
  link("current/dense", "dense");
  link("current/sparse", "sparse");
  link(folder(next).filename(), "current");
  discard(directory_ / kEarlier);

  std::error_code error;
  if (number_ != spared_) fs::rename(folder(number_), outdated, error);
  discard(outdated);
  number_ = next;
}

}  // namespace roundel::recommender
