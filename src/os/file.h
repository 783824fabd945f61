#pragma once

// Files whose every failure names the path and the cause. What is wrong with an input throws
// UsageError; a failure to write, such as a full disk, throws FileError.

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include "core/file_descriptor.h"
#include "roundel/errors.h"

namespace roundel {

class FileError : public Error {
 public:
  FileError(std::string_view verb, const std::filesystem::path& path, std::error_code cause);

  [[nodiscard]] std::error_code cause() const { return cause_; }

 private:
  std::error_code cause_;
};

/// A path as messages show it.
std::string quote_path(const std::filesystem::path& path);

/// A regular file, read by position. Safe to share between threads.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// As it was when opened.
  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Fills all of `bytes`; the end of the file is an error.
  void read_at(std::uint64_t offset, std::span<std::byte> bytes) const;

 private:
  std::filesystem::path path_;
  FileDescriptor descriptor_;
  std::uint64_t size_ = 0;
};

/// An unbuffered file that is written in place. Threads may share it for `write_at`.
class OutputFile {
 public:
  enum class Mode : std::uint8_t { kTruncate, kKeep };

  explicit OutputFile(std::filesystem::path path, Mode mode = Mode::kTruncate);

  /// Continues where the last `write` ended, from the start of the file.
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) const;
  /// Returns once the contents would survive a power cut.
  void sync() const;

 private:
  friend class AtomicFile;
  OutputFile(std::filesystem::path path, FileDescriptor descriptor);

  std::filesystem::path path_;
  FileDescriptor descriptor_;
  std::uint64_t end_ = 0;
};

struct AtomicFileOptions {
  /// The name until `commit`, which a kill leaves behind. By default the file has none, where the
  /// file system allows that.
  std::filesystem::path draft{};
  /// Less the umask.
  mode_t permissions = 0666;
  /// Whether it must survive a power cut, and not just the end of the process.
  bool durable = true;
};

/// A file that appears whole or not at all. Whatever was at `path` stays until `commit`.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path, const AtomicFileOptions& options = {});
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes) { file_.write(bytes); }
  void write(std::string_view text) { file_.write(text); }
  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) const {
    file_.write_at(offset, bytes);
  }
  void commit();

 private:
  [[nodiscard]] FileDescriptor create(const AtomicFileOptions& options);

  std::filesystem::path path_;
  /// A new name beside `path_`, and whether the file has it.
  std::filesystem::path partial_;
  bool is_named_ = false;
  bool is_durable_;
  OutputFile file_;
};

void write_file_atomically(const std::filesystem::path& path, std::string_view contents);

/// Even as a link that leads nowhere.
bool is_present(const std::filesystem::path& path);

/// Keeps other processes out of a directory while the descriptor is open. Gives nothing if one of
/// them holds it. A file system without locks keeps nobody out.
std::optional<FileDescriptor> lock_directory(const std::filesystem::path& path);

/// With its parents; it may exist already.
void make_directories(const std::filesystem::path& path);
/// Renames, then makes the new name survive a power cut.
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);
/// Makes the names in a directory survive a power cut.
void sync_directory(const std::filesystem::path& path);
/// Makes a file, or a directory with all that it holds, survive a power cut, whoever wrote it.
void sync_tree(const std::filesystem::path& path);

}  // namespace roundel
