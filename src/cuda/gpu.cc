#include "cuda/gpu.h"

#include <algorithm>
#include <map>
#include <mutex>

namespace roundel::cuda {
namespace {

// The driver clamps it to the highest that the GPU has.
constexpr int kHighPriority = -100;

/// Retained for as long as the process lasts, as the CUDA runtime does.
ContextHandle context_of(int device) {
  static std::mutex mutex;
  static auto* const kContexts = new std::map<int, ContextHandle>;
  const std::scoped_lock lock(mutex);
  ContextHandle& context = (*kContexts)[device];
  if (context == nullptr) api().cuDevicePrimaryCtxRetain(&context, handle_of_device(device));
  return context;
}

/// The default pool returns its memory whenever the GPU is waited for, and mapping it again is
/// slow.
PoolHandle pool_of(int device) {
  static std::mutex mutex;
  static auto* const kPools = new std::map<int, PoolHandle>;
  const std::scoped_lock lock(mutex);
  PoolHandle& pool = (*kPools)[device];
  if (pool != nullptr) return pool;
  const PoolSettings settings{.device = device};
  api().cuMemPoolCreate(&pool, &settings);
  std::uint64_t kept_bytes = std::uint64_t{256} << 20;
  api().cuMemPoolSetAttribute(pool, kReleaseThreshold, &kept_bytes);
  return pool;
}

void copy_and_wait(const auto& queue, CudaStream stream, const void* source, void* destination,
                   std::size_t bytes) {
  if (bytes == 0) return;
  const OnGpu scope(stream.device);
  queue(destination, source, bytes, handle_of(stream));
  api().cuStreamSynchronize(handle_of(stream));
}

}  // namespace

int handle_of_device(int device) {
  api().cuInit(0);
  int handle = 0;
  api().cuDeviceGet(&handle, device);
  return handle;
}

OnGpu::OnGpu(int device) {
  api().cuCtxPushCurrent_v2(context_of(device));
  api().cuThreadExchangeStreamCaptureMode.unchecked(&capture_mode_);
}

OnGpu::~OnGpu() {
  api().cuThreadExchangeStreamCaptureMode.unchecked(&capture_mode_);
  ContextHandle ours = nullptr;
  api().cuCtxPopCurrent_v2.unchecked(&ours);
}

Uuid uuid_of(int device) {
  Uuid uuid{};
  api().cuDeviceGetUuid_v2(&uuid, handle_of_device(device));
  return uuid;
}

bool is_capturing(CudaStream stream) {
  const OnGpu scope(stream.device);
  int status = kNotCapturing;
  api().cuStreamIsCapturing(handle_of(stream), &status);
  return status != kNotCapturing;
}

std::shared_ptr<void> allocate(std::size_t bytes, CudaStream first_user, CudaStream last_user) {
  if (bytes == 0) return nullptr;
  const OnGpu scope(first_user.device);
  void* memory = nullptr;
  api().cuMemAllocFromPoolAsync(&memory, bytes, pool_of(first_user.device), handle_of(first_user));
  return {memory, [last_user](void* used) {
            release_on(last_user.device, [&] { api().cuMemFreeAsync(used, handle_of(last_user)); });
          }};
}

void fill(CudaStream stream, std::byte* destination, std::size_t count, std::size_t element_bytes,
          std::uint64_t bits) {
  const OnGpu scope(stream.device);
  const std::size_t bytes = count * element_bytes;
  if (bits == 0) return api().cuMemsetD8Async(destination, 0, bytes, handle_of(stream));
  // The driver has no fill for 8 bytes, so one element is written and then doubled.
  for (std::size_t byte = 0; byte < element_bytes; ++byte) {
    api().cuMemsetD8Async(destination + byte, static_cast<unsigned char>(bits >> (8 * byte)), 1,
                          handle_of(stream));
  }
  for (std::size_t done = element_bytes; done < bytes; done *= 2) {
    api().cuMemcpyDtoDAsync_v2(destination + done, destination, std::min(done, bytes - done),
                               handle_of(stream));
  }
}

void upload(CudaStream stream, const void* host, void* destination, std::size_t bytes) {
  copy_and_wait(api().cuMemcpyHtoDAsync_v2, stream, host, destination, bytes);
}

void download(CudaStream stream, const void* source, void* host, std::size_t bytes) {
  copy_and_wait(api().cuMemcpyDtoHAsync_v2, stream, source, host, bytes);
}

Event::Event(CudaStream stream) : device_(stream.device) {
  const OnGpu scope(device_);
  EventHandle event = nullptr;
  api().cuEventCreate(&event, kEventDisableTiming);
  event_.reset(event, [device = device_](EventHandle used) {
    release_on(device, [&] { api().cuEventDestroy_v2(used); });
  });
  api().cuEventRecord(event, handle_of(stream));
}

bool Event::reached() const {
  const OnGpu scope(device_);
  const int result = api().cuEventQuery.unchecked(static_cast<EventHandle>(event_.get()));
  if (result == kNotReady) return false;
  Api::check("work on the GPU", result);
  return true;
}

void Event::wait() const {
  const OnGpu scope(device_);
  Api::check("work on the GPU",
             api().cuEventSynchronize.unchecked(static_cast<EventHandle>(event_.get())));
}

void Event::hold_back(CudaStream stream) const {
  const OnGpu scope(stream.device);
  api().cuStreamWaitEvent(handle_of(stream), static_cast<EventHandle>(event_.get()), 0);
}

Stream::Stream(int device, Priority priority) : stream_{.device = device} {
  const OnGpu scope(device);
  StreamHandle handle = nullptr;
  api().cuStreamCreateWithPriority(&handle, kStreamNonBlocking,
                                   priority == Priority::kHigh ? kHighPriority : 0);
  stream_.handle = handle;
}

Stream::~Stream() {
  release_on(stream_.device, [this] { api().cuStreamDestroy_v2(handle_of(stream_)); });
}

}  // namespace roundel::cuda
