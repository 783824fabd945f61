#pragma once

// Files whose CRC-32C is taken as they stream, while the bytes are in cache.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "os/file.h"

namespace roundel::recommender {

struct FileRecord {
  /// Relative to the checkpoint's folder.
  std::string name{};
  std::uint64_t bytes = 0;
  std::uint32_t crc32c = 0;
};

class CheckedWriter {
 public:
  CheckedWriter(const std::filesystem::path& folder, const std::string& name);

  void write(std::span<const std::byte> bytes);
  /// Returns once the file is on disk.
  [[nodiscard]] FileRecord finish() const;

 private:
  OutputFile file_;
  FileRecord record_;
};

/// Whether the limit on open files has room for so many readers beside a run's other files.
bool can_hold_open(std::size_t files);

/// Keeps the file open, so that it can be read whatever takes its name meanwhile.
class CheckedReader {
 public:
  /// Throws UsageError if the size is not the one expected.
  CheckedReader(const std::filesystem::path& path, std::optional<FileRecord> expected);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] std::uint64_t offset() const { return offset_; }
  /// Of what has been read.
  [[nodiscard]] std::uint32_t crc32c() const { return crc32c_; }
  /// A good size for the next read: a power of two, or all that is left.
  [[nodiscard]] std::size_t next_piece() const;

  /// From now on the file is open only while it is being read.
  void close_while_idle();

  /// Throws UsageError at the end of the file if the checksum is not the one expected.
  void read(std::span<std::byte> bytes);
  /// Reads it all from the start, into `copy` if there is one. Later reads expect the same bytes.
  void read_whole(CheckedWriter* copy = nullptr);

 private:
  std::filesystem::path path_;
  std::optional<InputFile> file_;
  std::uint64_t size_;
  bool stays_open_ = true;
  std::optional<std::uint32_t> expected_;
  std::uint64_t offset_ = 0;
  std::uint32_t crc32c_ = 0;
};

}  // namespace roundel::recommender
