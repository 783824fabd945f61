#include "recommender/checkpoint_store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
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
using data::quote_path;

constexpr std::string_view kPrefix = "save-";

bool is_present(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

/// Empty unless `path` is a link.
std::string target_of(const fs::path& path) {
  std::error_code error;
  return fs::read_symlink(path, error);
}

void discard(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
}

}  // namespace

fs::path find_checkpoint(const fs::path& path) {
  // The link is read once, so that a save during the restore cannot mix two checkpoints.
  const std::string target = target_of(path / "current");
  for (const fs::path& folder : {path / (target.empty() ? "current" : target), path}) {
    if (is_present(folder / kManifestName)) return folder;
  }
  std::string cause = fmt::format("it has no {0} and no current/{0}", kManifestName);
  if (!is_present(path)) cause = "it does not exist";
  if (is_present(path / "dense/config.json")) cause = "TensorFlow's checkpoints cannot be read";
  throw UsageError(fmt::format("cannot restore from {}: {}", quote_path(path), cause));
}

bool holds_no_save(const fs::path& directory) {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, error)) {
    const std::string name = entry.path().filename();
    if (name == "current" || name == kManifestName || name.starts_with(kPrefix)) return false;
  }
  return true;
}

CheckpointStore::CheckpointStore(fs::path directory) : directory_(std::move(directory)) {
  const auto refuse = [&](const std::string& cause) {
    throw UsageError(
        fmt::format("cannot save checkpoints in {}: {}", quote_path(directory_), cause));
  };
  std::error_code error;
  fs::create_directories(directory_, error);
  if (error) refuse(error.message());
  lock_ = FileDescriptor(open(directory_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_.is_open()) refuse(std::generic_category().message(errno));
  // Other failures mean a file system without locks.
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("another run is saving there");
  }

  if (const std::string target = target_of(directory_ / "current"); target.starts_with(kPrefix)) {
    std::from_chars(target.data() + kPrefix.size(), target.data() + target.size(), number_);
  }
  for (const std::string name : {"current", "dense", "sparse"}) {
    const fs::path ours =
        name == "current" ? folder(number_).filename() : "current" / fs::path(name);
    if (is_present(directory_ / name) && target_of(directory_ / name) != ours) {
      refuse(fmt::format("its '{}' is not a link that this trainer made; choose a new directory",
                         name));
    }
  }

  const fs::path probe = directory_ / "current.partial";
  discard(probe);
  fs::create_symlink(".", probe, error);
  if (error) refuse(fmt::format("cannot make a symbolic link: {}", error.message()));
  discard(probe);
}

std::optional<fs::path> CheckpointStore::spare_unless(const fs::path& restored) {
  std::error_code error;
  if (number_ == 0 || fs::equivalent(folder(number_), restored, error)) return std::nullopt;
  spared_ = number_;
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
  const fs::path partial = directory_ / "save.partial";
  const fs::path outdated = directory_ / "save.outdated";
  discard(partial);
  discard(outdated);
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

  std::error_code error;
  if (number_ != spared_) fs::rename(folder(number_), outdated, error);
  discard(outdated);
  number_ = next;
}

}  // namespace roundel::recommender
