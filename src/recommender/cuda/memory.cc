#include "recommender/cuda/memory.h"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include "core/arithmetic.h"

namespace roundel::recommender::gpu {
namespace {

using cuda::api;

/// So that no address is null, which a collective would take for a request to allocate.
constexpr std::size_t kLeastBytes = 16;

/// What a tally gives out.
void* placeholder() {
  static std::max_align_t unused;
  return &unused;
}

void require_memory(const char* function, int result, std::size_t bytes, std::string_view kind) {
  if (result == cuda::kOutOfMemory) {
    throw Error(fmt::format("{} has run out, for an array of {} MiB; use a smaller batch, or --cpu",
                            kind, divide_up(bytes, 1 << 20)));
  }
  cuda::Api::check(function, result);
}

}  // namespace

void* Memory::allocate(std::size_t bytes) {
  bytes = std::max(bytes, kLeastBytes);
  if (tally_ != nullptr) {
    tally_->on_gpu +=
        static_cast<double>(bytes < kPageBytes / 2 ? bytes : round_up(bytes, kPageBytes));
    return placeholder();
  }
  void* memory = nullptr;
  require_memory("cuMemAlloc", api().cuMemAlloc_v2.unchecked(&memory, bytes), bytes,
                 "the GPU's memory");
  arrays_.emplace_back(memory, [](void* used) { api().cuMemFree_v2.unchecked(used); });
  cuda::fill(device_.stream(), static_cast<std::byte*>(memory), bytes, 1, 0);
  return memory;
}

Pinned<void> Memory::pin(std::size_t bytes) {
  bytes = std::max(bytes, kLeastBytes);
  if (tally_ != nullptr) {
    tally_->pinned += static_cast<double>(bytes);
    return {placeholder(), placeholder()};
  }
  Pinned<void> memory;
  require_memory("cuMemHostAlloc",
                 api().cuMemHostAlloc.unchecked(&memory.host, bytes, cuda::kMapToDevice), bytes,
                 "pinned host memory");
  arrays_.emplace_back(memory.host, [](void* used) { api().cuMemFreeHost.unchecked(used); });
  api().cuMemHostGetDevicePointer_v2(&memory.gpu, memory.host, 0);
  std::memset(memory.host, 0, bytes);
  return memory;
}

void Memory::clear() noexcept {
  if (arrays_.empty()) return;
  cuda::release_on(device_.stream().device, [this] { device_.wait(); });
  arrays_.clear();
}

}  // namespace roundel::recommender::gpu
