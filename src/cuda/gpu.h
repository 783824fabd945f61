#pragma once

// Owners for the CUDA driver's objects. Any thread may use them, and all throw Error.

#include <cstddef>
#include <cstdint>
#include <memory>

#include "cuda/api.h"
#include "roundel/cuda.h"

namespace roundel::cuda {

/// Makes a GPU's primary context this thread's for a scope, and then restores the caller's.
class OnGpu {
 public:
  explicit OnGpu(int device);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  /// Relaxed, so that our calls do not ruin a CUDA graph that another thread is capturing.
  int capture_mode_ = kCaptureModeRelaxed;
};

/// A release fails only if the context is broken or gone, and the object is then gone with it.
template <typename Release>
void release_on(int device, const Release& release) noexcept {
  try {
    const OnGpu scope(device);
    release();
  } catch (const std::exception&) {
    return;
  }
}

/// What the driver calls the GPU of that number.
int handle_of_device(int device);
Uuid uuid_of(int device);

inline StreamHandle handle_of(CudaStream stream) {
  return static_cast<StreamHandle>(stream.handle);
}
bool is_capturing(CudaStream stream);

/// Memory that is valid from this point of `first_user` on, and is freed in the order of
/// `last_user`. Null for no bytes.
std::shared_ptr<void> allocate(std::size_t bytes, CudaStream first_user, CudaStream last_user);

/// Queues the writing of `count` elements, each of which is the low `element_bytes` of `bits`.
void fill(CudaStream stream, std::byte* destination, std::size_t count, std::size_t element_bytes,
          std::uint64_t bits);

// Both return when the copy has been made, after all that the stream holds.
void upload(CudaStream stream, const void* host, void* destination, std::size_t bytes);
void download(CudaStream stream, const void* source, void* host, std::size_t bytes);

/// A point in a stream: the end of what it holds when this is made.
class Event {
 public:
  explicit Event(CudaStream stream);

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool reached() const;
  void wait() const;
  /// Delays what is queued on `stream` from now on until the point is reached.
  void hold_back(CudaStream stream) const;

 private:
  int device_;
  std::shared_ptr<void> event_;
};

/// A stream of ours. It does not wait for the default stream.
class Stream {
 public:
  /// Transfers have the high one, so that they do not queue behind the work that they overlap.
  enum class Priority : std::uint8_t { kHigh, kNormal };

  explicit Stream(int device, Priority priority = Priority::kHigh);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] CudaStream get() const { return stream_; }

 private:
  CudaStream stream_;
};

}  // namespace roundel::cuda
