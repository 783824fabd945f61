#include "os/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "core/log.h"

namespace roundel {
namespace {

[[noreturn]] void fail_to(std::string_view verb, const std::filesystem::path& path) {
  throw FileError(verb, path, {errno, std::generic_category()});
}

[[noreturn]] void refuse_to_open(const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  throw UsageError(fmt::format("cannot open {}: {}", quote_path(path), cause));
}

/// Some file systems cannot sync a directory, or anything, and say so with EINVAL.
bool synced(const FileDescriptor& file) {
  return file.is_open() && (::fsync(file.get()) == 0 || errno == EINVAL);
}

std::filesystem::path partial_beside(const std::filesystem::path& path) {
  std::random_device random;
  return path.parent_path() / fmt::format(".partial-{:08x}{:08x}", random(), random());
}

std::filesystem::path folder_of(const std::filesystem::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

std::string link_to(const FileDescriptor& file) {
  return fmt::format("/proc/self/fd/{}", file.get());
}

}  // namespace

FileError::FileError(std::string_view verb, const std::filesystem::path& path,
                     std::error_code cause)
    : Error(fmt::format("cannot {} {}: {}", verb, quote_path(path), cause.message())),
      cause_(cause) {}

std::string quote_path(const std::filesystem::path& path) { return quote(path.native()); }

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  struct stat status{};
  // Opening a pipe would otherwise wait for a writer.
  descriptor_ = FileDescriptor(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!descriptor_.is_open() || ::fstat(descriptor_.get(), &status) != 0) refuse_to_open(path_);
  if (S_ISDIR(status.st_mode)) {
    throw UsageError(fmt::format("{} is a directory, not a file", quote_path(path_)));
  }
  if (!S_ISREG(status.st_mode)) {
    throw UsageError(fmt::format("{} is a pipe or a device; only a regular file can be read twice",
                                 quote_path(path_)));
  }
  size_ = static_cast<std::uint64_t>(status.st_size);
}

void InputFile::read_at(std::uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pread(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read", path_);
    if (count == 0)
      throw UsageError(
          fmt::format("{}, byte {}: the file is truncated", quote_path(path_), offset));
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
}

OutputFile::OutputFile(std::filesystem::path path, Mode mode)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(),
                         O_WRONLY | O_CREAT | O_CLOEXEC | (mode == Mode::kTruncate ? O_TRUNC : 0),
                         0666)) {
  if (!descriptor_.is_open()) fail_to("create", path_);
}

OutputFile::OutputFile(std::filesystem::path path, FileDescriptor descriptor)
    : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

void OutputFile::write(std::span<const std::byte> bytes) {
  write_at(end_, bytes);
  end_ += bytes.size();
}

void OutputFile::write_at(std::uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write", path_);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
}

void OutputFile::sync() const {
  if (!synced(descriptor_)) fail_to("write", path_);
}

AtomicFile::AtomicFile(std::filesystem::path path, const AtomicFileOptions& options)
    : path_(std::move(path)),
      partial_(options.draft.empty() ? partial_beside(path_) : options.draft),
      is_durable_(options.durable),
      file_(path_, create(options)) {}

FileDescriptor AtomicFile::create(const AtomicFileOptions& options) {
  const auto open = [&](const std::filesystem::path& path, int flags) {
    return FileDescriptor(::open(path.c_str(), flags | O_WRONLY | O_CLOEXEC, options.permissions));
  };
  if (options.draft.empty()) {
    FileDescriptor file = open(folder_of(path_), O_TMPFILE);
    if (file.is_open() && is_present(link_to(file))) return file;
  } else {
    ::unlink(partial_.c_str());
  }
  FileDescriptor file = open(partial_, O_CREAT | O_EXCL);
  if (!file.is_open()) fail_to("create", path_);
  is_named_ = true;
  return file;
}

AtomicFile::~AtomicFile() {
  if (is_named_) ::unlink(partial_.c_str());
}

void AtomicFile::commit() {
  if (is_durable_) file_.sync();
  if (!is_named_ && ::linkat(AT_FDCWD, link_to(file_.descriptor_).c_str(), AT_FDCWD,
                             partial_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    fail_to("write", path_);
  }
  is_named_ = true;
  if (std::rename(partial_.c_str(), path_.c_str()) != 0) fail_to("replace", path_);
  is_named_ = false;
  if (is_durable_) sync_directory(folder_of(path_));
}

void write_file_atomically(const std::filesystem::path& path, std::string_view contents) {
  AtomicFile file(path);
  file.write(contents);
  file.commit();
}

bool is_present(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error));
}

std::optional<FileDescriptor> lock_directory(const std::filesystem::path& path) {
  FileDescriptor directory(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!directory.is_open()) refuse_to_open(path);
  if (::flock(directory.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return std::nullopt;
  return directory;
}

void make_directories(const std::filesystem::path& path) {
  if (path.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) throw FileError("create the directory", path, error);
}

void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_to("replace", to);
  sync_directory(folder_of(to));
}

void sync_directory(const std::filesystem::path& path) {
  const FileDescriptor directory(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // A directory may allow writing and not reading, and then it cannot be synced.
  if (!synced(directory) && errno != EACCES) fail_to("write the directory", path);
}

void sync_tree(const std::filesystem::path& path) {
  std::error_code error;
  std::vector<std::filesystem::path> paths{path};
  if (std::filesystem::is_directory(path, error)) {
    for (std::filesystem::recursive_directory_iterator entry(path, error), end;
         !error && entry != end; entry.increment(error)) {
      if (!entry->is_symlink()) paths.push_back(*entry);
    }
    if (error) throw FileError("list", path, error);
  }
  std::ranges::reverse(paths);  // A directory comes after what it holds.
  for (const std::filesystem::path& each : paths) {
    if (std::filesystem::is_directory(each, error)) {
      sync_directory(each);
    } else if (!synced(FileDescriptor(::open(each.c_str(), O_RDONLY | O_CLOEXEC)))) {
      fail_to("write", each);
    }
  }
}

}  // namespace roundel
