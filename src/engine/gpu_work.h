#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "cuda/gpu.h"

namespace roundel {

/// Work that has been queued on GPUs, and may not have run yet.
struct GpuWork {
  std::vector<cuda::Event> ends;
  /// It was cut short, so that its outputs hold no result although `ends` are reached.
  std::atomic<bool> aborted = false;

  [[nodiscard]] bool has_run() const { return std::ranges::all_of(ends, &cuda::Event::reached); }
};

}  // namespace roundel
