#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "recommender/cuda/device.h"

namespace roundel::recommender::gpu {

/// The driver hands out large arrays in pages of this size.
inline constexpr std::size_t kPageBytes = std::size_t{2} << 20;

/// In bytes. Doubles, because a model that is refused may not have a size that fits 64 bits.
struct MemoryUse {
  double on_gpu = 0;
  double pinned = 0;
};

/// Host memory that a GPU can reach, with the address for each.
template <typename T>
struct Pinned {
  T* host = nullptr;
  T* gpu = nullptr;
};

/// Owns arrays, which start at zero. With a `tally` it only adds their sizes to that, and their
/// addresses must not be used: so the code that allocates a model also tells what that will take.
class Memory {
 public:
  Memory(Device& device, MemoryUse* tally) : device_(device), tally_(tally) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() { clear(); }

  [[nodiscard]] Device& device() const { return device_; }
  /// Another owner, which counts if this one does.
  [[nodiscard]] Memory sibling() const { return {device_, tally_}; }

  template <typename T>
  T* array(std::size_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
  Matrix matrix(std::size_t rows, std::size_t stride, Element element) {
    return {allocate(rows * stride * size_of(element)), stride, element};
  }
  template <typename T>
  T* copy_of(const std::vector<T>& values) {
    T* copy = array<T>(values.size());
    upload(std::span(values), copy);
    return copy;
  }
  template <typename T>
  Pinned<T> pinned(std::size_t count) {
    const Pinned<void> memory = pin(count * sizeof(T));
    return {static_cast<T*>(memory.host), static_cast<T*>(memory.gpu)};
  }

  /// Waits for the GPU.
  template <typename T>
  void upload(std::span<const T> values, T* array) const {
    if (tally_ == nullptr)
      cuda::upload(device_.stream(), values.data(), array, values.size_bytes());
  }
  /// Waits for the GPU, and frees all arrays.
  void clear() noexcept;

 private:
  void* allocate(std::size_t bytes);
  Pinned<void> pin(std::size_t bytes);

  Device& device_;
  MemoryUse* tally_;
  std::vector<std::shared_ptr<void>> arrays_;
};

}  // namespace roundel::recommender::gpu
