#pragma once

#include <cstddef>
#include <filesystem>
#include <utility>

namespace roundel::embedding {

/// Floats that start at zero, aligned to a cache line. Large ones lie on huge pages where the
/// system has them, and take memory only as they are touched.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t size);
  /// Backed by a nameless file in `directory`, which vanishes however the process ends.
  Buffer(std::size_t size, const std::filesystem::path& directory);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Buffer();

  [[nodiscard]] float* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// Makes room for at least `size` floats. The contents are lost if it has to grow.
  float* reserve(std::size_t size) {
    if (size > size_ || data_ == nullptr) *this = Buffer(size);
    return data_;
  }

 private:
  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(mapped_, other.mapped_);
  }

  float* data_ = nullptr;
  std::size_t size_ = 0;
  bool mapped_ = false;
};

}  // namespace roundel::embedding
