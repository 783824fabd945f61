#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "core/file_descriptor.h"

namespace roundel::shm {

/// Nameless memory that the ranks of a host share. It is zero until written, takes no space until
/// touched, and disappears with the last process that holds it.
class SharedFile {
 public:
  explicit SharedFile(FileDescriptor descriptor) : descriptor_(std::move(descriptor)) {}
  static std::shared_ptr<SharedFile> create();

  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

  /// Maps a region, growing the file if need be. Both numbers are multiples of `page_size()`.
  /// Ranks that share this object see a region at one address, which is what lets ThreadSanitizer
  /// check the protocols that run on it.
  std::shared_ptr<std::byte> map(std::size_t offset, std::size_t bytes);

  /// Gives a region's memory back to the system.
  void discard(std::size_t offset, std::size_t bytes) const;

  static std::size_t page_size();

 private:
  FileDescriptor descriptor_;
  std::mutex mutex_;
  std::map<std::size_t, std::weak_ptr<std::byte>> mappings_;
};

}  // namespace roundel::shm
