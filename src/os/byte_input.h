#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "core/file_descriptor.h"

namespace roundel {

/// A file or pipe from start to end, inflated if it is gzip. Throws UsageError, with the path.
class ByteInput {
 public:
  explicit ByteInput(std::filesystem::path path);
  ByteInput(const ByteInput&) = delete;
  ByteInput& operator=(const ByteInput&) = delete;
  ~ByteInput();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Fills all of `bytes` unless the file ends.
  std::size_t read(std::span<char> bytes);

 private:
  class Inflater;

  std::size_t read_stored(std::span<char> bytes);

  std::filesystem::path path_;
  FileDescriptor descriptor_;
  /// Read to tell gzip, and not yet handed out.
  std::string head_;
  std::unique_ptr<Inflater> inflater_;
};

}  // namespace roundel
