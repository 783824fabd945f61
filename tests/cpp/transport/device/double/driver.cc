#include <array>
#include <bit>
#include <cstring>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "transport/device/double/controls.h"
#include "transport/device/double/ptx.h"
#include "transport/device/double/streams.h"

using namespace gpu_double;

namespace {

constexpr int kOutOfMemory = 2;
constexpr int kInvalidDevice = 101;
constexpr int kNotFound = 500;
constexpr int kNotReady = 600;
constexpr std::size_t kLargestAllocation = std::size_t{1} << 30;
constexpr int kPoison = 0xEE;

using Event = std::shared_future<void>;

struct Module {
  std::string source;
  std::list<Kernel> kernels;
};

/// Freed memory is kept, as a pool would keep it, so that a late use reads poison.
struct Owned {
  static Owned& get() {
    static auto* const kOwned = new Owned;
    return *kOwned;
  }

  std::mutex mutex;
  std::map<const void*, std::vector<std::byte>> blocks;
  std::list<Module> modules;
};

std::atomic<int> allocations = 0;
std::array<char, kGpus> contexts;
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

int gpu_double_allocations() { return allocations; }

GPU_DOUBLE_API int cuInit(unsigned /*flags*/) { return 0; }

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
  return 0;
}

GPU_DOUBLE_API int cuCtxPopCurrent_v2(void** context) {
  *context = &contexts.at(context_stack.at(--context_depth));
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
  stream_of(stream).mark().wait();
  return 0;
}

GPU_DOUBLE_API int cuStreamWaitEvent(void* stream, Event* event, unsigned /*flags*/) {
  stream_of(stream).queue([point = *event] { point.wait(); }, 0);
  return 0;
}

GPU_DOUBLE_API int cuEventCreate(Event** event, unsigned /*flags*/) {
  *event = new Event;
  return 0;
}

GPU_DOUBLE_API int cuEventRecord(Event* event, void* stream) {
  *event = stream_of(stream).mark();
  return 0;
}

GPU_DOUBLE_API int cuEventQuery(Event* event) {
  return event->wait_for(std::chrono::seconds(0)) == std::future_status::ready ? 0 : kNotReady;
}

GPU_DOUBLE_API int cuEventDestroy_v2(Event* event) {
  delete event;
  return 0;
}

GPU_DOUBLE_API int cuMemAllocAsync(void** address, std::size_t bytes, void* stream) {
  if (bytes == 0) misuse("an allocation has no bytes");
  if (bytes > kLargestAllocation) return kOutOfMemory;
  ++allocations;
  {
    std::vector<std::byte> block(bytes);
    const std::byte* data = block.data();
    const std::scoped_lock lock(Owned::get().mutex);
    Owned::get().blocks[data] = std::move(block);
    *address = std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(data) | kGpuAddressBit);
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
  stream_of(stream).queue([=] { std::memcpy(to, on_host(from), bytes); }, 2000);
  return 0;
}

// Like the driver with pageable memory, it has read the source by the time that it returns.
GPU_DOUBLE_API int cuMemcpyHtoDAsync_v2(void* to, const char* from, std::size_t bytes,
                                        void* stream) {
  stream_of(stream).queue(
      [to, data = std::string(from, bytes)] { std::memcpy(on_host(to), data.data(), data.size()); },
      5000);
  return 0;
}

GPU_DOUBLE_API int cuModuleLoadData(Module** module, const char* source) {
  const std::scoped_lock lock(Owned::get().mutex);
  *module = &Owned::get().modules.emplace_back(Module{source, {}});
  return 0;
}

GPU_DOUBLE_API int cuModuleGetFunction(Kernel** kernel, Module* module, const char* name) {
  *kernel = &module->kernels.emplace_back(parse_kernel(module->source, name));
  return (*kernel)->code.empty() ? kNotFound : 0;
}

GPU_DOUBLE_API int cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned blocks_y,
                                  unsigned blocks_z, unsigned threads, unsigned threads_y,
                                  unsigned threads_z, unsigned /*shared_bytes*/, void* stream,
                                  void** parameters, void** /*extra*/) {
  if (blocks == 0 || blocks_y * blocks_z * threads_y * threads_z != 1) misuse("the grid is wrong");
  std::vector<std::uint64_t> arguments(kernel->parameters.size());
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    std::memcpy(&arguments[index], parameters[index], sizeof(std::uint64_t));
  }
  stream_of(stream).queue([=] { run_kernel(*kernel, arguments, blocks, threads); });
  return 0;
}
