#include "transport/device/backends.h"

#include <algorithm>
#include <set>

#include "transport/device/ipc/backend.h"
#include "transport/device/nccl/backend.h"

namespace roundel::device {

void configure_backends(const Config& config) { nccl::set_variables(config); }

// As NCCL sees it, so that ranks which have been told to pose as hosts do use NCCL.
std::string identify_gpu(int device) { return nccl::identify_gpu(device); }

const Backend* choose_backend(const Config& config, std::span<const int> ranks,
                              std::span<const std::string> gpus) {
  if (config.gpu_transport == GpuTransport::kHost) return nullptr;
  const bool on_one_host = config.hosts.empty() || std::ranges::all_of(ranks, [&](int rank) {
                             return config.hosts[rank] == config.hosts[ranks[0]];
                           });
  const bool share_a_gpu = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  const bool prefer_ipc = share_a_gpu || config.gpu_transport == GpuTransport::kIpc;
  return ranks.size() == 1 || (on_one_host && prefer_ipc) ? &ipc::backend() : &nccl::backend();
}

}  // namespace roundel::device
