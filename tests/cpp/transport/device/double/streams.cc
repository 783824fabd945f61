#include "transport/device/double/streams.h"

#include <unistd.h>

#include <array>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <thread>
#include <utility>
#include <vector>

#include "transport/device/double/controls.h"

namespace gpu_double {
namespace {

std::mutex streams_mutex;

std::list<Stream>& all_streams() {
  static auto* const kStreams = new std::list<Stream>;
  return *kStreams;
}

}  // namespace

void Stream::queue(std::function<void()> work, int delay_microseconds) {
  const std::scoped_lock lock(mutex_);
  work_.emplace_back([work = std::move(work), delay_microseconds] {
    std::this_thread::sleep_for(std::chrono::microseconds(delay_microseconds));
    work();
  });
  if (!std::exchange(running_, true)) std::thread([this] { run(); }).detach();
}

void Stream::queue_command(std::function<void()> work, int delay_microseconds) {
  constexpr int kQueueLength = 1024;
  if (++commands_ > kQueueLength) misuse("a stream's queue is full, so the call would block");
  queue(
      [this, work = std::move(work)] {
        work();
        --commands_;
      },
      delay_microseconds);
}

std::shared_future<void> Stream::mark() {
  const auto reached = std::make_shared<std::promise<void>>();
  std::shared_future<void> future = reached->get_future();
  queue([reached] { reached->set_value(); }, 0);
  return future;
}

void Stream::run() {
  std::unique_lock lock(mutex_);
  while (!work_.empty()) {
    const std::function<void()> next = std::move(work_.front());
    work_.pop_front();
    lock.unlock();
    while (frozen) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    next();
    lock.lock();
  }
  running_ = false;
}

std::string variable(const char* name, const std::string& fallback) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): as NCCL does.
  return value == nullptr ? fallback : value;
}

int machine() { return variable("GPU_DOUBLE_ONE_MACHINE", "0") == "1" ? 0 : getpid(); }

Stream* new_stream(int device) {
  const std::scoped_lock lock(streams_mutex);
  return &all_streams().emplace_back(device);
}

void drain(int device) {
  std::vector<std::shared_future<void>> ends;
  {
    const std::scoped_lock lock(streams_mutex);
    for (Stream& stream : all_streams()) {
      if (stream.device == device) ends.push_back(stream.mark());
    }
  }
  for (const auto& end : ends) end.wait();
}

Stream& stream_of(void* handle) {
  static const auto kDefaults = [] {
    std::array<Stream*, kGpus> streams{};
    for (int device = 0; device < kGpus; ++device) streams.at(device) = new_stream(device);
    return streams;
  }();
  if (current_device() < 0) misuse("the thread has no context");
  Stream* stream =
      handle == nullptr ? kDefaults.at(current_device()) : static_cast<Stream*>(handle);
  if (stream->device != current_device()) misuse("the stream is another GPU's");
  return *stream;
}

std::byte* on_host(const void* address) {
  const auto bits = reinterpret_cast<std::uintptr_t>(address);
  if ((bits & kGpuAddressBit) == 0) misuse("the address is not a GPU's");
  return reinterpret_cast<std::byte*>(bits ^ kGpuAddressBit);  // NOLINT(performance-no-int-to-ptr)
}

void* on_gpu(const void* host) {
  return std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(host) | kGpuAddressBit);
}

void misuse(const char* what) {
  std::fprintf(stderr, "The GPU double was misused: %s\n", what);
  std::abort();
}

}  // namespace gpu_double

using gpu_double::Stream;

void gpu_double_pause(void* stream, int milliseconds) {
  static_cast<Stream*>(stream)->queue([] {}, milliseconds * 1000);
}

void gpu_double_freeze(void* stream, bool frozen) { static_cast<Stream*>(stream)->frozen = frozen; }

void gpu_double_capture(void* stream, bool capturing) {
  static_cast<Stream*>(stream)->capturing = capturing;
}
