#include "state/folders.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <fstream>
#include <system_error>
#include <thread>

#include <fmt/core.h>

#include "core/ranks.h"
#include "roundel/errors.h"

namespace roundel::state {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = ".roundel-lock";
/// A launcher that has just been killed may still be ending its job.
constexpr std::chrono::seconds kLockPatience{2};

/// A POSIX lock, since it works over NFS and stays out of forked children.
bool lock(const FileDescriptor& file) {
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (lockf(file.get(), F_TLOCK, 0) != 0) {
    if ((errno != EACCES && errno != EAGAIN) || std::chrono::steady_clock::now() > deadline) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

/// A lock file has two lines: the job, and who holds it.
std::array<std::string, 2> read_claim(const fs::path& folder) {
  std::array<std::string, 2> lines;
  std::ifstream file(folder / kLockFile);
  for (std::string& line : lines) std::getline(file, line);
  return lines;
}

}  // namespace

JobFolder::JobFolder(const std::string& job) : path_(fmt::format("{}-{}", job, own_host_name())) {}

bool JobFolder::exists() const {
  struct stat status{};
  return lstat(path_.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & 077U) == 0;
}

void JobFolder::create() const {
  const int error = mkdir(path_.c_str(), 0700) == 0 ? EPERM : errno;
  if (exists()) return;
  throw Error(
      fmt::format("cannot make the private folder '{}': {}; set TMPDIR to a folder that "
                  "every host has",
                  path_.string(), std::generic_category().message(error)));
}

// Repeats, for a rank that adds a file meanwhile.
void JobFolder::remove() const {
  std::error_code ignored;
  for (int tries = 0; tries < 100 && exists(); ++tries) fs::remove_all(path_, ignored);
}

bool JobFolder::has(Mark mark, std::uint64_t run) const {
  return access(path_of(mark, run).c_str(), F_OK) == 0;
}

void JobFolder::set(Mark mark, std::uint64_t run, bool value) const {
  const fs::path file = path_of(mark, run);
  if (value) {
    FileDescriptor(open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)).close();
  } else {
    unlink(file.c_str());
  }
}

fs::path JobFolder::path_of(Mark mark, std::uint64_t run) const {
  constexpr std::array kNames{"resize", "handed-over", "refused"};
  return path_ / fmt::format("{}.{}", kNames.at(static_cast<std::size_t>(mark)), run);
}

FileDescriptor claim_state_folder(const fs::path& folder, std::string_view job) {
  const auto refusal = [&] {
    return UsageError(fmt::format("cannot keep state in '{}': {}", folder.string(),
                                  std::generic_category().message(errno)));
  };
  std::error_code ignored;
  fs::create_directories((folder / "").parent_path().parent_path(), ignored);
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) throw refusal();
  FileDescriptor file(
      open((folder / kLockFile).c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!file.is_open()) throw refusal();
  if (!lock(file)) {
    if (errno == EACCES || errno == EAGAIN) {
      throw UsageError(
          fmt::format("another job ({}) keeps its state in '{}'; give each job a "
                      "folder of its own",
                      read_claim(folder)[1], folder.string()));
    }
    fmt::print(stderr, "roundel: '{}' cannot be locked, so nothing keeps other jobs out of it\n",
               folder.string());
  }
  // Written over the last one, which needs no new block on a full disk.
  const std::string claim = fmt::format("{}\nprocess {} on {}\n", job, getpid(), own_host_name());
  if (pwrite(file.get(), claim.data(), claim.size(), 0) != std::ssize(claim) ||
      ftruncate(file.get(), std::ssize(claim)) != 0 || fsync(file.get()) != 0) {
    throw refusal();
  }
  return file;
}

bool sees_claim(const fs::path& folder, std::string_view job) {
  return read_claim(folder)[0] == job;
}

}  // namespace roundel::state
