#include <array>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "transport/device/double/controls.h"
#include "transport/device/double/kernels.h"
#include "transport/device/double/streams.h"

using namespace gpu_double;

namespace {

constexpr int kOutOfMemory = 2;
constexpr int kNoDevice = 100;
constexpr int kInvalidDevice = 101;
constexpr int kNotFound = 500;
constexpr int kNotReady = 600;
constexpr std::size_t kLargestAllocation = std::size_t{1} << 30;
constexpr int kPoison = 0xEE;

struct Event {
  std::shared_future<void> reached;
  int earlier_launches = 0;
};

/// Freed memory is kept, as a pool would keep it, so that a late use reads poison.
struct Owned {
  static Owned& get() {
    static auto* const kOwned = new Owned;
    return *kOwned;
  }

  std::mutex mutex;
  std::map<const void*, std::vector<std::byte>> blocks;
};

std::atomic<int> launches = 0;
std::atomic<int> host_waits = 0;
std::atomic<std::size_t> downloaded_bytes = 0;
std::array<char, kGpus> contexts;
std::array<std::atomic<bool>, kGpus> is_blocked;
thread_local std::array<int, 16> context_stack;
thread_local std::size_t context_depth = 0;

void queue_poison(void* address, void* stream) {
  const std::scoped_lock lock(Owned::get().mutex);
  std::vector<std::byte>& block = Owned::get().blocks.at(on_host(address));
  stream_of(stream).queue([&block] { std::memset(block.data(), kPoison, block.size()); });
}

}  // namespace

int gpu_double::current_device() {
  return context_depth == 0 ? -1 : context_stack.at(context_depth - 1);
}

void gpu_double_launch(void* stream, const std::function<void()>& kernel) {
  ++launches;
  stream_of(stream).queue(kernel, 20);
}

std::string gpu_double_variable(const char* name) { return variable(name, ""); }

int gpu_double_allocations() { return allocations; }
int gpu_double_host_waits() { return host_waits; }
std::size_t gpu_double_downloaded_bytes() { return downloaded_bytes; }

void gpu_double_block_driver(void* handle) {
  auto& stream = *static_cast<Stream*>(handle);
  is_blocked.at(stream.device) = true;
  stream.mark().wait();
  is_blocked.at(stream.device) = false;
  is_blocked.at(stream.device).notify_all();
}

GPU_DOUBLE_API int cuDeviceGetCount(int* count) {
  *count = std::stoi(variable("GPU_DOUBLE_GPUS", std::to_string(kGpus)));
  return 0;
}

GPU_DOUBLE_API int cuInit(unsigned /*flags*/) {
  return variable("GPU_DOUBLE_GPUS", "") == "0" ? kNoDevice : 0;
}

GPU_DOUBLE_API int cuDeviceGetName(char* name, int length, int /*device*/) {
  std::strncpy(name, "a double", length);
  return 0;
}

GPU_DOUBLE_API int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  constexpr int kComputeCapabilityMajor = 75;
  if (attribute != kComputeCapabilityMajor) misuse("the attribute is not the GPU's capability");
  *value = std::stoi(variable("GPU_DOUBLE_CAPABILITY", "9"));
  return 0;
}

GPU_DOUBLE_API int cuMemGetInfo_v2(std::size_t* available, std::size_t* total) {
  *available = *total = std::stoull(variable("GPU_DOUBLE_FREE_BYTES", "17179869184"));
  return 0;
}

GPU_DOUBLE_API int cuGetErrorString(int result, const char** text) {
  *text = result == kOutOfMemory ? "out of memory" : "invalid argument";
  return 0;
}

GPU_DOUBLE_API int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal < kGpus ? 0 : kInvalidDevice;
}

GPU_DOUBLE_API int cuDeviceGetUuid_v2(char* uuid, int device) {
  const std::array<std::int64_t, 2> identity{machine(), device};
  std::memcpy(uuid, identity.data(), sizeof(identity));
  return 0;
}

GPU_DOUBLE_API int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &contexts.at(device);
  return 0;
}

GPU_DOUBLE_API int cuCtxPushCurrent_v2(void* context) {
  context_stack.at(context_depth++) =
      static_cast<int>(static_cast<char*>(context) - contexts.data());
  is_blocked.at(current_device()).wait(true);
  return 0;
}

GPU_DOUBLE_API int cuCtxPopCurrent_v2(void** context) {
  *context = &contexts.at(context_stack.at(--context_depth));
  return 0;
}

GPU_DOUBLE_API int cuCtxGetDevice(int* device) {
  *device = stream_of(nullptr).device;
  return 0;
}

GPU_DOUBLE_API int cuCtxSynchronize() {
  ++host_waits;
  drain(stream_of(nullptr).device);
  return 0;
}

GPU_DOUBLE_API int cuStreamGetCtx(const Stream* stream, void** context) {
  *context = &contexts.at(stream->device);
  return 0;
}

// Addresses do not say whose they are, so this serves frameworks on GPU 0 only.
GPU_DOUBLE_API int cuPointerGetAttribute(int* device, int attribute, const void* address) {
  constexpr int kDeviceOrdinal = 9;
  if (attribute != kDeviceOrdinal) misuse("the attribute is not a pointer's GPU");
  on_host(address);
  *device = 0;
  return 0;
}

GPU_DOUBLE_API int cuThreadExchangeStreamCaptureMode(int* /*mode*/) { return 0; }

GPU_DOUBLE_API int cuStreamCreateWithPriority(void** stream, unsigned /*flags*/, int /*priority*/) {
  *stream = new_stream(stream_of(nullptr).device);
  return 0;
}

GPU_DOUBLE_API int cuStreamDestroy_v2(void* /*stream*/) { return 0; }

GPU_DOUBLE_API int cuStreamIsCapturing(void* stream, int* status) {
  *status = stream_of(stream).capturing ? 1 : 0;
  return 0;
}

GPU_DOUBLE_API int cuStreamSynchronize(void* stream) {
  ++host_waits;
  stream_of(stream).mark().wait();
  return 0;
}

GPU_DOUBLE_API int cuStreamWaitEvent(void* stream, Event* event, unsigned /*flags*/) {
  stream_of(stream).queue([point = event->reached] { point.wait(); }, 0);
  return 0;
}

GPU_DOUBLE_API int cuEventCreate(Event** event, unsigned /*flags*/) {
  *event = new Event;
  return 0;
}

GPU_DOUBLE_API int cuEventRecord(Event* event, void* stream) {
  *event = {stream_of(stream).mark(), launches};
  return 0;
}

GPU_DOUBLE_API int cuEventQuery(Event* event) {
  return event->reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready ? 0
                                                                                       : kNotReady;
}

GPU_DOUBLE_API int cuEventSynchronize(Event* event) {
  if (event->earlier_launches == launches) ++host_waits;
  event->reached.wait();
  return 0;
}

GPU_DOUBLE_API int cuEventDestroy_v2(Event* event) {
  delete event;
  return 0;
}

GPU_DOUBLE_API int cuMemPoolCreate(void** pool, const int* settings) {
  *pool = &contexts.at(settings[3]);
  return 0;
}

GPU_DOUBLE_API int cuMemPoolSetAttribute(void* /*pool*/, int /*attribute*/, void* /*value*/) {
  return 0;
}

GPU_DOUBLE_API int cuMemAllocFromPoolAsync(void** address, std::size_t bytes, void* pool,
                                           void* stream) {
  if (pool != &contexts.at(stream_of(stream).device)) misuse("the pool is another GPU's");
  if (bytes == 0) misuse("an allocation has no bytes");
  if (bytes > kLargestAllocation) return kOutOfMemory;
  ++allocations;
  {
    std::vector<std::byte> block(bytes);
    const std::byte* data = block.data();
    const std::scoped_lock lock(Owned::get().mutex);
    Owned::get().blocks[data] = std::move(block);
    *address = on_gpu(data);
  }
  queue_poison(*address, stream);
  return 0;
}

GPU_DOUBLE_API int cuMemFreeAsync(void* address, void* stream) {
  queue_poison(address, stream);
  return 0;
}

GPU_DOUBLE_API int cuMemsetD8Async(void* to, unsigned char value, std::size_t bytes, void* stream) {
  stream_of(stream).queue([=] { std::memset(on_host(to), value, bytes); });
  return 0;
}

GPU_DOUBLE_API int cuMemcpyDtoDAsync_v2(void* to, const void* from, std::size_t bytes,
                                        void* stream) {
  stream_of(stream).queue([=] { std::memcpy(on_host(to), on_host(from), bytes); });
  return 0;
}

GPU_DOUBLE_API int cuMemcpyDtoHAsync_v2(void* to, const void* from, std::size_t bytes,
                                        void* stream) {
  downloaded_bytes += bytes;
  stream_of(stream).queue([=] { std::memcpy(to, on_host(from), bytes); }, 2000);
  return 0;
}

// Like the driver, it has read a source that is not pinned by the time that it returns.
GPU_DOUBLE_API int cuMemcpyHtoDAsync_v2(void* to, const char* from, std::size_t bytes,
                                        void* stream) {
  if (is_pinned(from)) {
    stream_of(stream).queue([=] { std::memcpy(on_host(to), from, bytes); }, 2000);
    return 0;
  }
  stream_of(stream).queue(
      [to, data = std::string(from, bytes)] { std::memcpy(on_host(to), data.data(), data.size()); },
      5000);
  return 0;
}

GPU_DOUBLE_API int cuModuleLoadData(const char** module, const char* ptx) {
  *module = ptx;
  return 0;
}

GPU_DOUBLE_API int cuModuleGetFunction(const Kernel** kernel, const char* module,
                                       const char* name) {
  *kernel = find_kernel(module, name);
  return *kernel == nullptr ? kNotFound : 0;
}

GPU_DOUBLE_API int cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned blocks_y,
                                  unsigned blocks_z, unsigned threads, unsigned threads_y,
                                  unsigned threads_z, unsigned /*shared_bytes*/, void* stream,
                                  void** parameters, void** /*extra*/) {
  if (blocks == 0 || blocks_y * blocks_z * threads_y * threads_z != 1) misuse("the grid is wrong");
  const std::string argument(static_cast<const char*>(parameters[0]), kernel->argument_bytes);
  stream_of(stream).queue_command([=] { kernel->run(argument.data(), blocks, threads); }, 300);
  return 0;
}
