// Memory that processes share, and the stream operations on it. What cuda.h calls undefined, or
// warns may deadlock, ends the process or hangs here too.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <thread>

#include "transport/device/double/controls.h"
#include "transport/device/double/streams.h"

using namespace gpu_double;

namespace {

constexpr int kInvalidValue = 1;
constexpr int kOutOfMemory = 2;
constexpr int kInvalidContext = 201;
constexpr int kAlreadyRegistered = 712;
constexpr int kNotSupported = 801;
constexpr std::size_t kPage = 4096;
constexpr std::size_t kLargestAllocation = std::size_t{1} << 29;

struct Handle {
  int process;
  int descriptor;
  std::size_t bytes;
  std::array<char, 48> unused;
};

/// A file, which each importer holds a shared lock on.
struct Allocation {
  int descriptor;
  std::size_t bytes;
  bool is_imported;
};

struct State {
  static State& get() {
    static auto* const kState = new State;
    return *kState;
  }

  std::mutex mutex;
  std::map<const std::byte*, Allocation> allocations;
  /// Host memory, with its size.
  std::map<const std::byte*, std::size_t> registered;
  /// By GPU: the end of the latest write or wait in any of its streams.
  std::map<int, std::shared_future<void>> latest;
};

std::atomic<GpuDoubleIpc> mode = GpuDoubleIpc::kBetweenProcesses;
/// Ranks that are threads see a signal at different addresses. This tells ThreadSanitizer of it.
std::atomic<int> signals = 0;

bool ranks_are_threads() { return mode != GpuDoubleIpc::kBetweenProcesses; }

std::size_t whole_pages(std::size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

/// It ends just before a page that faults.
void* map(const Allocation& allocation, int sharing) {
  const std::size_t length = whole_pages(allocation.bytes);
  void* range = mmap(nullptr, length + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  auto* start = static_cast<std::byte*>(
      mmap(range, length, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, allocation.descriptor, 0));
  std::byte* memory = start + (length - allocation.bytes) / 16 * 16;
  const std::scoped_lock lock(State::get().mutex);
  State::get().allocations.emplace(memory, allocation);
  return on_gpu(memory);
}

/// Work that is still queued on it then faults.
void unmap(void* address, bool is_imported) {
  const std::scoped_lock lock(State::get().mutex);
  std::byte* memory = on_host(address);
  const auto entry = State::get().allocations.extract(memory);
  if (!entry || entry.mapped().is_imported != is_imported) misuse("memory is released wrongly");
  if (!is_imported && flock(entry.mapped().descriptor, LOCK_EX | LOCK_NB) != 0) {
    misuse("memory is freed while another process has it open");
  }
  std::byte* start = memory - reinterpret_cast<std::uintptr_t>(memory) % kPage;
  if (mmap(start, whole_pages(entry.mapped().bytes), PROT_NONE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
    misuse("memory cannot be unmapped");
  }
  close(entry.mapped().descriptor);
}

std::atomic<std::uint32_t>& signal_at(const void* address) {
  const std::scoped_lock lock(State::get().mutex);
  std::byte* memory = on_host(address);
  const auto covers = [memory](const auto& range) {
    return memory >= range.first && memory < range.first + range.second;
  };
  if (std::ranges::none_of(State::get().registered, covers)) {
    misuse("a stream writes or waits for host memory that is not registered");
  }
  return *reinterpret_cast<std::atomic<std::uint32_t>*>(memory);
}

/// CUDA does not see what these wait for, so it may run those of different streams in the order of
/// their calls.
void queue_in_order(void* handle, std::function<void()> work) {
  Stream& stream = stream_of(handle);
  if (ranks_are_threads()) return stream.queue_command(std::move(work), 20);
  const std::scoped_lock lock(State::get().mutex);
  std::shared_future<void>& latest = State::get().latest[stream.device];
  if (latest.valid()) stream.queue([previous = latest] { previous.wait(); }, 0);
  stream.queue_command(std::move(work), 20);
  latest = stream.mark();
}

}  // namespace

void gpu_double_set_ipc(GpuDoubleIpc wanted) { mode = wanted; }

int gpu_double_shared_allocations() {
  const std::scoped_lock lock(State::get().mutex);
  return static_cast<int>(State::get().allocations.size());
}

GPU_DOUBLE_API int cuMemAlloc_v2(void** address, std::size_t bytes) {
  if (bytes == 0 || current_device() < 0) return kInvalidValue;
  if (bytes > kLargestAllocation) return kOutOfMemory;
  ++allocations;
  const int descriptor = memfd_create("gpu-double", MFD_CLOEXEC);
  if (ftruncate(descriptor, static_cast<off_t>(whole_pages(bytes))) != 0) return kOutOfMemory;
  *address = map({descriptor, bytes, false}, MAP_SHARED);
  std::memset(on_host(*address), 0xEE, std::min(bytes, kPage));
  return 0;
}

GPU_DOUBLE_API int cuMemFree_v2(void* address) {
  unmap(address, false);
  return 0;
}

bool gpu_double::is_pinned(const void* host) {
  const std::scoped_lock lock(State::get().mutex);
  return State::get().registered.contains(static_cast<const std::byte*>(host));
}

GPU_DOUBLE_API int cuMemHostAlloc(std::byte** host, std::size_t bytes, unsigned flags) {
  if ((flags & 2) == 0) misuse("host memory is pinned, but not for the GPU to address");
  void* address = nullptr;
  if (const int result = cuMemAlloc_v2(&address, bytes)) return result;
  *host = on_host(address);
  const std::scoped_lock lock(State::get().mutex);
  State::get().registered.emplace(*host, bytes);
  return 0;
}

GPU_DOUBLE_API int cuMemFreeHost(std::byte* host) {
  unmap(on_gpu(host), false);
  const std::scoped_lock lock(State::get().mutex);
  if (State::get().registered.erase(host) == 0) misuse("host memory was not pinned");
  return 0;
}

GPU_DOUBLE_API int cuIpcGetMemHandle(Handle* handle, void* address) {
  if (mode == GpuDoubleIpc::kUnsupported) return kNotSupported;
  const std::scoped_lock lock(State::get().mutex);
  const auto found = State::get().allocations.find(on_host(address));
  if (found == State::get().allocations.end() || found->second.is_imported) return kInvalidValue;
  *handle = {getpid(), found->second.descriptor, found->second.bytes, {}};
  return 0;
}

GPU_DOUBLE_API int cuIpcOpenMemHandle_v2(void** address, Handle handle, unsigned flags) {
  if (flags != 1) return kInvalidValue;
  if (current_device() < 0 || (handle.process == getpid() && !ranks_are_threads())) {
    return kInvalidContext;
  }
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.descriptor);
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0 || flock(descriptor, LOCK_SH | LOCK_NB) != 0) return kInvalidValue;
  *address = map({descriptor, handle.bytes, true},
                 mode == GpuDoubleIpc::kLosesStores ? MAP_PRIVATE : MAP_SHARED);
  return 0;
}

GPU_DOUBLE_API int cuIpcCloseMemHandle(void* address) {
  unmap(address, true);
  return 0;
}

GPU_DOUBLE_API int cuMemHostRegister_v2(std::byte* host, std::size_t bytes, unsigned flags) {
  if ((flags & 2) == 0) misuse("host memory is registered, but not for the GPU to address");
  const std::scoped_lock lock(State::get().mutex);
  return State::get().registered.emplace(host, bytes).second ? 0 : kAlreadyRegistered;
}

GPU_DOUBLE_API int cuMemHostGetDevicePointer_v2(void** address, std::byte* host, unsigned flags) {
  const std::scoped_lock lock(State::get().mutex);
  *address = on_gpu(host);
  return flags == 0 && State::get().registered.contains(host) ? 0 : kInvalidValue;
}

GPU_DOUBLE_API int cuMemHostUnregister(std::byte* host) {
  const std::scoped_lock lock(State::get().mutex);
  if (State::get().registered.erase(host) == 0) misuse("host memory was not registered");
  return 0;
}

GPU_DOUBLE_API int cuStreamWriteValue32_v2(void* stream, void* address, std::uint32_t value,
                                           unsigned flags) {
  if (flags != 0) return kNotSupported;
  queue_in_order(stream, [=] {
    ++signals;
    signal_at(address) = value;
  });
  return 0;
}

GPU_DOUBLE_API int cuStreamWaitValue32_v2(void* stream, void* address, std::uint32_t value,
                                          unsigned flags) {
  if (flags != 0) return kNotSupported;
  queue_in_order(stream, [=] {
    while (static_cast<std::int32_t>(signal_at(address) - value) < 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    ++signals;
  });
  return 0;
}
